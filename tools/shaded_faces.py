"""Draw a face as a lit relief. Once it is blurred, a model takes it for a photo, which it does not with a stand-in.

Places and sizes are in pixels of an aligned crop.
"""

import cv2
import numpy as np

from insightface_cb.specs import CROP

_Y, _X = np.mgrid[:CROP, :CROP].astype(np.float32)


def _inside(distance: np.ndarray) -> np.ndarray:
    """A soft mask: 1 where the distance is negative."""
    return 1 / (1 + np.exp(np.clip(distance, -30, 30)))


def _paint(pixels: np.ndarray, mask: np.ndarray, colour: np.ndarray) -> None:
    pixels += np.clip(mask, 0, 1)[..., None] * (colour - pixels)


class _Head:
    def __init__(self, rng: np.random.Generator) -> None:
        self.rng = rng
        self.y = _Y + 0.8 * self.texture(14) + 0.7 * self.mirrored(8)
        across = _X - CROP / 2 + 0.8 * self.texture(14) + 0.7 * self.mirrored(8, sign=-1)
        self.yaw = rng.normal(0, 0.22)
        self.half_width = self.about(43, 0.08)
        self.head_x = across + 22 * self.yaw
        jaw = 1 - self.about(0.16, 0.4) * np.clip((self.y - 60) / 50, 0, 1.5) ** 2
        half_height = np.where(self.y > 55, self.about(59, 0.06), 68)
        self.radius = np.hypot(self.head_x / (self.half_width * jaw), (self.y - 55) / half_height)  # 1 on the outline
        self.dome = np.sqrt(np.clip(1 - self.radius**2, 0, 1))
        self.x = self.head_x - 24 * self.yaw * self.dome  # from the middle of the face
        self.brows = rng.uniform(39, 44)
        self.skin = np.array([215, 165, 138]) * rng.uniform(0.45, 1.05) * np.exp(rng.normal(0, 0.04, 3))
        self.hair = np.array([50, 40, 34]) * min(self.about(1, 0.7), 3.5)

    def about(self, value: float, spread: float) -> float:
        return value * np.exp(self.rng.normal(0, spread))

    def texture(self, grain: float) -> np.ndarray:
        field = cv2.GaussianBlur(self.rng.standard_normal((CROP, CROP), np.float32), (0, 0), grain)
        return field / field.std()

    def mirrored(self, grain: float, sign: int = 1) -> np.ndarray:
        field = self.texture(grain)
        return (field + sign * field[:, ::-1]) / np.sqrt(2)

    def spot(
        self, x: float, y: float, width: float, height: float, bend: float = 0, sharpness: float = 1
    ) -> np.ndarray:
        """A soft oval on both sides of the face."""
        across = ((np.abs(self.x) - x) / width) ** 2
        return np.exp(-((across + ((self.y - y - bend * across) / height) ** 2) ** sharpness))

    def relief(self) -> np.ndarray:
        spot, about = self.spot, self.about
        ridge = np.interp(self.y, [44, 54, 71, 75, 79], [0, 3, 12, 10, 0]) * about(1, 0.15)
        ridge_width = np.interp(self.y, [50, 74], [about(5, 0.2), about(7.5, 0.2)])
        nose = ridge * np.exp(-(((self.x - 4 * self.yaw) / ridge_width) ** 2)) + 4 * spot(about(8.5, 0.1), 74, 3.5, 3.5)
        eyes = 2 * spot(18, 52, 7, 3.5) + 2 * spot(17, self.brows, 14, 4) - about(5, 0.3) * spot(16, 51, 11, 7)
        from_fold = np.abs(self.x) - 11 - 0.62 * (self.y - 74)
        folds = about(1.5, 0.5) * np.exp(-((from_fold / 2.2) ** 2) - ((self.y - 83) / 10) ** 2)
        cheeks = about(3, 0.4) * spot(24, 71, 11, 10) - folds
        mouth_and_chin = 3 * spot(0, 90, 17, 9) - 2 * spot(0, 101, 11, 3) + 3 * spot(0, 108, 11, 6)
        height = 34 * self.dome + nose + eyes + cheeks + mouth_and_chin + 0.4 * self.mirrored(5)
        return cv2.GaussianBlur(height.astype(np.float32), (0, 0), 1)

    def colours(self) -> np.ndarray:
        spot, about, skin, rng = self.spot, self.about, self.skin, self.rng
        white = np.full(3, 1.1 * skin.mean())
        pixels = skin * (1 + 0.03 * self.texture(1) + 0.04 * self.mirrored(4))[..., None]
        _paint(pixels, about(0.35, 0.4) * spot(17, 51, 11, 6), skin * 0.5)
        brows = spot(19, self.brows, 11, about(2.4, 0.3), rng.uniform(0, 4), 1.5)
        _paint(pixels, about(0.6, 0.35) * brows, np.minimum(self.hair, skin * 0.5))
        opening = about(2.3, 0.2)
        eyes = spot(18, 52, 6.5, opening, 0, 2)
        _paint(pixels, 0.85 * spot(18, 50.8, 8, opening + 0.6, 1, 2), skin * 0.22)  # lashes
        _paint(pixels, 0.7 * eyes, white)
        _paint(pixels, 1.2 * eyes * spot(17.6, 51.6, 3.4, 4, 0, 3), np.array([40, 36, 34]) * about(1, 0.4))
        _paint(pixels, 0.7 * spot(about(5.5, 0.2), 76.5, 3, 1.5), skin * 0.2)  # nostrils
        _paint(pixels, rng.uniform(-0.5, 0.45) * spot(0, 106, 38, 24, -14, 2), self.hair)  # a beard, for half
        smile, width = rng.uniform(-1, 3.5), about(16, 0.12)
        _paint(pixels, 0.8 * spot(0, 93.5, width, about(4, 0.25) + 0.4 * smile, -smile, 2), skin * [0.8, 0.6, 0.64])
        _paint(pixels, 0.8 * spot(0, 92.5, width + 1, 1 + 0.6 * max(smile, 0), -smile, 2), skin * 0.25)
        if smile > 1.5:
            _paint(pixels, 0.8 * spot(0, 92.3, 0.7 * width, 0.55 * smile, -smile / 2, 2), white)
        return pixels

    def lit_face(self) -> np.ndarray:
        height = self.relief()
        down, across = np.gradient(height)
        lamp_x, lamp_y = self.rng.normal(0, 0.45), self.rng.normal(-0.4, 0.3)
        lengths = np.sqrt((1 + across**2 + down**2) * (1 + lamp_x**2 + lamp_y**2))
        direct = np.clip((1 - across * lamp_x - down * lamp_y) / lengths, 0, 1)
        hollows = np.clip(1 + 0.07 * (height - cv2.GaussianBlur(height, (0, 0), 6)), 0.4, 1.1)
        ambient = self.rng.uniform(0.2, 0.55)
        light = (ambient + (1.1 - ambient) * direct) * hollows
        shine = self.rng.uniform(5, 40) * direct**20
        return self.colours() * light[..., None] + shine[..., None]

    def portrait(self) -> np.ndarray:
        rng, y, side, half = self.rng, self.y, np.abs(self.head_x), self.half_width
        pixels = rng.uniform(20, 190) * np.exp(rng.normal(0, 0.15, 3)) * (1 + 0.35 * self.texture(9))[..., None]
        hair = self.hair * (1 + 0.25 * self.texture(1.2) + 0.2 * self.texture(5))[..., None]
        long_hair = rng.random() < 1 / 3
        behind = _inside((side - half - rng.uniform(5, 14)) / 2) * _inside((y - (130 if long_hair else 58)) / 5)
        _paint(pixels, behind, hair)
        neck = _inside(np.abs(self.head_x + 8 * self.yaw) - 0.75 * half) * _inside(80 - y)
        _paint(pixels, neck, self.skin * 0.5)
        if not long_hair:
            from_ears = np.hypot((np.abs(self.head_x + 12 * self.yaw) - half) / 6, (y - 62) / 13)
            _paint(pixels, _inside(8 * (from_ears - 1)), self.skin * 0.65)
        _paint(pixels, _inside(50 * (self.radius - 1)), self.lit_face())
        hairline = np.minimum(rng.normal(8, 9) + 38 * (side / half) ** 4 + 3 * self.texture(5), 55)
        _paint(pixels, _inside((y - hairline) / 2.5) * _inside(30 * (self.radius - 1.2)), hair)
        return pixels


def draw(rng: np.random.Generator) -> np.ndarray:
    """An aligned (112, 112, 3) RGB crop of nobody."""
    return cv2.GaussianBlur(_Head(rng).portrait(), (0, 0), 0.7).clip(0, 255).astype(np.uint8)
