"""Accuracy on a pair list of aligned crops as it is, and with the second image of each pair reduced to a few pixels."""

import argparse
from pathlib import Path

import cv2
import numpy as np

from insightface_cb.data.packing import decode_crop
from insightface_cb.data.reader import ImageReader
from insightface_cb.evaluation.pair_images import images_of_list
from insightface_cb.evaluation.pair_lists import read_pairs
from insightface_cb.metrics.vectors import unit
from insightface_cb.metrics.verification import ten_fold
from insightface_cb.models.embedder import open_model
from insightface_cb.models.embeddings import Embedder
from insightface_cb.specs import CROP

_BATCH = 64


def _vectors(model: Embedder, reader: ImageReader, rows: np.ndarray, side: int) -> np.ndarray:
    def reduced(row: int) -> np.ndarray:
        small = cv2.resize(decode_crop(reader, row, reader.read(row)), (side, side), interpolation=cv2.INTER_AREA)
        return cv2.resize(small, (CROP, CROP), interpolation=cv2.INTER_LINEAR)

    distinct, places = np.unique(rows, return_inverse=True)
    batches = (distinct[start : start + _BATCH].tolist() for start in range(0, len(distinct), _BATCH))
    return unit(np.concatenate([model(np.stack(list(map(reduced, batch)))) for batch in batches]))[places]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--side", type=int, default=16)
    args = parser.parse_args()
    pairs = read_pairs(args.pairs)
    images = images_of_list(pairs, None, None)
    for path in args.models:
        model = open_model(path)
        sharp = _vectors(model, images.reader, images.rows, CROP)
        small = _vectors(model, images.reader, images.rows[1::2], args.side)
        for title, second in (("as it is", sharp[1::2]), (f"at {args.side} pixels", small)):
            distances = ((sharp[0::2] - second) ** 2).sum(axis=1)
            print(f"{path}, {title}: {ten_fold(distances, pairs.same).accuracy:.2f}", flush=True)


if __name__ == "__main__":
    main()
