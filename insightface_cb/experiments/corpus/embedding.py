"""The embeddings by which the diverse row chooses its images: given, or made with the user's model."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from insightface_cb.data.diversity import Diverse
from insightface_cb.errors import UserError, option
from insightface_cb.experiments.options import Options, recipe_option
from insightface_cb.faces import detection
from insightface_cb.gallery.selection import diverse_selection
from insightface_cb.models.embeddings import embed_source, embeddings_fingerprint
from insightface_cb.pipeline.steps import Corpus, Model, Selection
from insightface_cb.system.devices import inference_device


@dataclass(frozen=True)
class CorpusEmbeddings:
    options: Options
    corpus: Corpus
    folder: Path
    key: str
    model: Model | None = None  # makes the folder

    @classmethod
    def of(cls, options: Options, corpus: Corpus) -> "CorpusEmbeddings | None":
        if len(options.embeddings or options.models) > 1:
            raise UserError(
                f"The diverse row needs one set of embeddings. Give {option('embeddings')} once, "
                f"or else {recipe_option('models')} once."
            )
        if options.embeddings:
            folder = options.embeddings[0]
            return cls(options, corpus, folder, embeddings_fingerprint(folder, options.cache))
        if not options.models:
            return None
        model = Model.given(options.spec_of(options.models[0]))
        key = options.store.place("embeddings", corpus.key, model.key).name
        return cls(options, corpus, options.store.root / "embeddings" / key, key, model)

    def _embed(self, stage: Path) -> None:
        assert self.model
        self.corpus.fetch()
        embedder = self.model.open(inference_device(None if self.options.slurm else self.options.devices))
        embed_source(self.corpus.manifest, embedder, detection.detect, stage, self.folder)

    @cached_property
    def _diverse(self) -> Diverse:
        if self.model:
            self.options.store.ensure(self.folder, self._embed)
        return diverse_selection(self.corpus.manifest, self.folder)

    @property
    def selection(self) -> Selection:
        return Selection(self.key, lambda: self._diverse)

    def counts(self) -> np.ndarray:
        """Each identity's images that may be chosen. The corpus is embedded now, if it has not been."""
        manifest = self.corpus.manifest
        kept = np.bincount(manifest.labels[self._diverse.keep], minlength=len(manifest.names))
        return np.minimum(kept, self.corpus.counts)
