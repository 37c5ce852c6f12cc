import io

import numpy as np
import pytest
from PIL import Image

from insightface_cb.data.sources import open_source
from insightface_cb.specs import Training
from insightface_cb.training.batches import Batches

TRAINING = Training(steps=6, batch_size=40, device_batch=20)


@pytest.mark.parametrize("source", ["pack", "crops"])
def test_batches_hold_what_pillow_reads_or_its_mirror(request, source):
    batches = Batches(open_source(request.getfixturevalue(source)), TRAINING, 0, [0, 1])
    mirrored = []
    for step, batch in enumerate(list(batches.stream(0, 3))):
        images = np.concatenate([micro_batch.images for micro_batch in batch.micro_batches])
        for planes, row in zip(images, batches.rows(step).tolist(), strict=True):
            expected = np.asarray(Image.open(io.BytesIO(batches.reader.read(row)))).transpose(2, 0, 1)
            mirrored.append(not np.array_equal(planes, expected))
            np.testing.assert_array_equal(planes, expected[:, :, ::-1] if mirrored[-1] else expected)
    assert 0.4 < np.mean(mirrored) < 0.6


def test_masks_in_parts_are_those_of_one_draw_for_the_whole_batch(pack):
    micro_batches = Batches(open_source(pack), TRAINING, 1001, [0, 1])[3].micro_batches
    draws = np.random.PCG64([TRAINING.seed, 2, 3]).random_raw((40, 251)).view(np.uint16)[:, :1001]
    np.testing.assert_array_equal(np.concatenate([micro_batch.keep for micro_batch in micro_batches]), draws >= 26214)
