"""Draw `models/reference_crops.jpg`, from which `models/usability.py` learns where a model puts unreadable faces."""

import cv2
import numpy as np

from insightface_cb.models import usability
from tools import degradations as d
from tools.shaded_faces import draw

# Most are middling: faces that are degraded further land near these places too. One for each of `usability.FAULTS`.
_ROWS = (
    lambda face, rng: d.blur(face, 3.5, rng),
    lambda face, rng: d.blur(face, 4.5, rng),
    lambda face, rng: d.low_resolution(face, 16, rng),
    lambda face, rng: d.low_resolution(face, 13, rng),
    lambda face, rng: d.motion(face, 23, rng, degrees=0),
    lambda face, rng: d.motion(face, 23, rng, degrees=rng.choice([45, 135])),
    lambda face, rng: d.motion(face, 23, rng, degrees=90),
    lambda face, rng: d.dark(face, 0.1, rng),
    lambda face, rng: d.bright(face, 4.5, rng),
    lambda face, rng: d.noise(face, 45, rng),
    lambda face, rng: d.compression(face, 56, rng),
    lambda face, rng: d.covered(face, "all", rng),
    lambda face, rng: d.covered(d.blur(face, 2, rng), "side", rng),
    lambda face, rng: d.covered(d.blur(face, 2, rng), "top", rng),
    lambda face, rng: d.no_face(face, 48, rng),
    lambda face, rng: d.upside_down(face, None, rng),
    lambda face, rng: d.zoom_blur(face, 1.7, rng),
)


def sheet() -> bytes:
    """A JPEG: a row of crops for each fault, then rows of clean faces. Every crop shows another face."""
    rng = np.random.default_rng(0)
    *first, last = _ROWS
    rows = [*first, *[lambda face, rng: face] * usability.CLEAN_ROWS, last]
    crops = [[row(draw(rng).astype(np.float32), rng) for _ in range(usability.COLUMNS)] for row in rows]
    crops.insert(len(first), crops.pop())  # drawn last, so that the row changes no other face
    pixels = np.vstack([np.hstack(row) for row in crops]).clip(0, 255).round().astype(np.uint8)
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 92])[1].tobytes()


if __name__ == "__main__":
    usability.REFERENCE_CROPS.write_bytes(sheet())
