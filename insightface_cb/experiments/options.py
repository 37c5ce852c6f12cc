"""What a user may choose when running a recipe."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path
from typing import Any

from insightface_cb.engines.choice import choose_engine, choose_engine_for_cluster
from insightface_cb.errors import UserError, option
from insightface_cb.options import fields_of, taken
from insightface_cb.pipeline.store import Store
from insightface_cb.specs import (
    DEFAULT_EPOCHS,
    PAPER_BATCH,
    RECIPE_SETTINGS,
    ManifestOptions,
    ModelSpec,
    RecipeOptions,
    Training,
    engine_for,
    steps_for,
)
from insightface_cb.system.progress import note

_OPTIONAL_SIZES = ("identities", "depths", "n_values", "min_images", "people")
_SIZE_TITLES = {
    "networks": "network",
    "images": "images",
    "identities": "identities",
    "depths": "depths",
    "n_values": "n values",
    "min_images": "n",
}
_STAND_IN_NETWORKS = {"r18": "tiny", "r34": "tiny", "r50": "tiny", "mobilenetv2": "tiny-mobile"}
_FLAGS = {one.name: one.flags[0] for one in fields_of(RecipeOptions)}

# A field for each setting of a training, which is None until it is chosen.
_TrainingChoices: Any = make_dataclass(
    "_TrainingChoices", [(name, Any, field(default=None, kw_only=True)) for name in RECIPE_SETTINGS], frozen=True
)


def recipe_option(name: str, value: object = None) -> str:
    """`errors.option`, for the arguments of `run_recipe`."""
    return option(name, value, flag=_FLAGS.get(name))


@dataclass(frozen=True)
class Settings(_TrainingChoices):
    """A recipe's sizes, and any settings of its trainings. A size left at zero is one that the recipe does not have."""

    networks: tuple[str, ...] = ()
    images: int = 0
    identities: int = 0
    depths: tuple[int, ...] = ()
    n_values: tuple[int, ...] = ()
    min_images: int = 0
    epochs: float = DEFAULT_EPOCHS
    people: int = 0  # held out, in `your_corpus`
    paper_networks: tuple[str, ...] = ()

    def for_stand_in(self) -> "Settings":
        """The same depths and n on fewer people, with a network and a schedule for two cores."""
        networks = tuple(_STAND_IN_NETWORKS.get(name, name) for name in self.networks)
        if len(set(networks)) < len(networks) or "r100" in networks:
            networks = ("tiny", "tiny2", "tiny3")[: len(networks)]
        identities = 24 if self.identities else 0
        smaller = replace(self, networks=networks, images=1200, identities=identities, epochs=6)
        return smaller.changed({"batch_size": 32})

    def changed(self, choices: Mapping[str, Any], also: Collection[str] = ()) -> "Settings":
        """`also` are sizes that the recipe has, although it leaves them at zero."""
        unused = [name for name in _OPTIONAL_SIZES if name in choices and name not in also and not getattr(self, name)]
        for name in unused:
            note(f"This recipe has no use for {option(name)}.")
        return replace(self, **{name: value for name, value in choices.items() if name not in unused})

    @property
    def network(self) -> str:
        if len(self.networks) != 1:
            raise UserError(f"This recipe trains one network. Give {option('network')} a single name.")
        return self.networks[0]

    def each_network(self) -> list[tuple[str, str]]:
        """Each network, after the paper's network whose place it takes."""
        free = [name for name in self.paper_networks if name not in self.networks]
        return [(name if name in self.paper_networks or not free else free.pop(0), name) for name in self.networks]

    @property
    def chosen(self) -> dict[str, Any]:
        """The settings of a training that are not left to their defaults."""
        return {name: getattr(self, name) for name in RECIPE_SETTINGS if getattr(self, name) is not None}

    def training(self, network: str, loss: str | None, images: int, seed: int, **fixed: Any) -> Training:
        """With as many steps as the epochs take over `images`. A `loss` and `fixed` settings go before the user's."""
        settings = self.chosen | fixed
        if loss:
            settings["loss"] = loss
        steps = steps_for(images, settings.get("batch_size", PAPER_BATCH), self.epochs)
        return Training.with_defaults(network=network, steps=steps, seed=seed, **settings)

    def size_differences(self, paper: "Settings", names: Iterable[str] = _SIZE_TITLES) -> list[str]:
        def shown(value: Any) -> str:
            return ", ".join(map(str, value)) if isinstance(value, tuple) else f"{value:,}"

        found = []
        for name in names:
            ours = getattr(self, name)
            theirs = getattr(paper, name)
            if ours != theirs:
                found.append(f"{_SIZE_TITLES[name]} {shown(ours)} (paper: {shown(theirs) if theirs else 'all'})")
        return found

    def training_differences(self, trainings: Iterable[Training]) -> list[str]:
        """How `trainings`, which these settings made, differ from the paper's or from our reading of it."""
        found = []
        if self.epochs != DEFAULT_EPOCHS:
            found.append(f"epochs {self.epochs:g} (the paper does not say; our reading is {DEFAULT_EPOCHS:.1f})")
        for training in trainings:
            lines = training.differences()
            if "device_batch" not in self.chosen:  # it only follows a small batch
                lines.pop("device_batch", None)
            if self.chosen.get("loss", Training.loss) != Training.loss:
                lines["loss"] = f"loss {training.loss} (paper: {Training.loss})"
            found += lines.values()
        return list(dict.fromkeys(found))

    def has_sizes_of(self, paper: "Settings") -> bool:
        """Whether the rows are as large as the paper's, and trained as long with its loss. Some may be left out."""
        some = all(set(getattr(self, name)) <= set(getattr(paper, name)) for name in ("networks", "depths", "n_values"))
        same = all(getattr(self, name) == getattr(paper, name) for name in ("images", "identities", "min_images"))
        return some and same and self.epochs >= paper.epochs and self.chosen.get("loss", Training.loss) == Training.loss


@dataclass(frozen=True)
class RunOptions(RecipeOptions):
    """All that a user chose for one run of a recipe."""

    store: Store
    choices: dict[str, Any] = field(default_factory=dict)  # fields of Settings
    out: Path = Path("results")
    reading: ManifestOptions = field(default_factory=ManifestOptions)

    @classmethod
    def of(cls, given: Mapping[str, Any], store: Store, out: Path) -> "RunOptions":
        """`given` are the checked options of `run_recipe`."""
        reading = taken(ManifestOptions, given)
        choices = {name: value for name, value in given.items() if name not in _FLAGS and name not in reading}
        if "network" in choices:
            choices["networks"] = choices.pop("network")
        options = cls(store, choices, out, reading, **{name: value for name, value in given.items() if name in _FLAGS})
        if not (options.models or options.init):
            options.refuse("it was given no model", "input_range", "channels")
        return options

    @property
    def starts_afresh(self) -> bool:
        """Whether this is a dry run with no store. It needs no keys, as nothing can be stored."""
        return self.dry_run and not self.store.root.exists()

    @property
    def cache(self) -> Path | None:
        return None if self.starts_afresh else self.store.cache

    def seed_range(self, default: int = 1) -> range:
        return range(self.first_seed, self.first_seed + (self.seeds or default))

    def spec_of(self, model: str | Path) -> ModelSpec:
        """One of the `models`, or `init`, with what the user said of its input."""
        return ModelSpec(model, input_range=self.input_range, channels=self.channels)

    def settings(self, base: Settings, also: Collection[str] = ()) -> Settings:
        """`base` as the user changed it, with the engine that will train."""
        settings = base.changed(self.choices, also)
        wanted = settings.chosen.get("engine") or engine_for(settings.chosen.get("precision"))
        engine = choose_engine_for_cluster(wanted) if self.slurm else choose_engine(wanted, self.devices)[0]
        return settings.changed({"engine": engine})

    def refuse(self, why: str, *names: str) -> None:
        """Stop if something was given that the recipe would pass over."""
        for name in names:
            if name in self.choices or getattr(self, name, None):
                raise UserError(f"This recipe does not take {recipe_option(name)}: {why}.")
