"""From image files and arrays to detections in their pixels."""

import cv2
import numpy as np
import pytest
import torch
from faster_coco_eval import mask as rle
from PIL import Image, ImageOps
from torchvision.ops import box_iou

from prae_deploy import Detector, PraeError, append, demo
from prae_deploy.data.images import read_image
from prae_deploy.data.masks import LazyMasks
from prae_deploy.runtime.preprocessing import preprocess_images
from prae_deploy.spec.letterbox import LetterboxTransform
from prae_deploy.spec.metadata import Preprocessing

IMAGE, BOXES, CLASSES = demo.scene(1)


@pytest.fixture(scope="module")
def detector():
    return Detector(append(demo.MODEL), threads=1)


@pytest.mark.parametrize("resize", ["letterbox", "corner", "stretch"])
def test_detections_match_ground_truth(resize):
    (actual,) = Detector(append(demo.MODEL, resize=resize), threads=1)(IMAGE)
    overlaps = box_iou(torch.tensor(BOXES).float(), torch.tensor(actual.boxes)).numpy()
    assert ((overlaps * (CLASSES[:, None] == actual.classes)).max(axis=1) > 0.6).mean() > 0.7
    assert actual.boxes.min() >= 0 and (actual.boxes[:, 2:] <= IMAGE.shape[1::-1]).all()
    assert actual.candidates > len(actual)


def save_with_exif_rotation(path):
    image, exif = Image.fromarray(np.rot90(IMAGE[..., ::-1])), Image.Exif()
    exif[0x0112] = 6
    image.save(path, exif=exif)
    assert np.array_equal(ImageOps.exif_transpose(Image.open(path)), IMAGE[..., ::-1])


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("café crème.PNG", lambda path: cv2.imwrite(path, IMAGE)),
        ("16.png", lambda path: cv2.imwrite(path, IMAGE.astype(np.uint16) * 257)),
        ("16.tif", lambda path: cv2.imwrite(path, IMAGE.astype(np.uint16) * 257)),
        ("alpha.png", lambda path: cv2.imwrite(path, cv2.cvtColor(IMAGE, cv2.COLOR_BGR2BGRA))),
        ("turned.png", save_with_exif_rotation),
    ],
)
def test_image_formats_give_identical_boxes(detector, tmp_path, name, save):
    save(tmp_path / name)
    np.testing.assert_array_equal(*(actual.boxes for actual in detector([tmp_path / name, IMAGE])))


def test_greyscale_files_and_arrays_give_identical_boxes(detector, tmp_path):
    grey = cv2.cvtColor(IMAGE, cv2.COLOR_BGR2GRAY)
    cv2.imwrite(tmp_path / "grey.png", grey)
    actual = detector([str(tmp_path / "grey.png"), grey, np.dstack([grey] * 3)])
    assert len(actual[0]) and all(
        np.array_equal(detections.boxes, actual[0].boxes) for detections in actual
    )


@pytest.mark.parametrize("size", [(1, 1), (1, 5000), (5000, 2)])
def test_boxes_are_clipped_for_extreme_aspect_ratios(detector, size):
    (actual,) = detector(np.zeros((*size, 3), np.uint8))
    assert (actual.boxes[:, 2:] <= size[::-1]).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "not an image"),
        (b"hello", "not an image"),
        (cv2.imencode(".jpg", IMAGE)[1].tobytes()[:5000], "damaged"),
        (b"P6 90000 90000 255 ", "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_raises(detector, tmp_path, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(PraeError, match=f"a.jpg.*{cause}"):
        detector(tmp_path / "a.jpg")


@pytest.mark.parametrize("array", [IMAGE / 255, IMAGE.transpose(2, 0, 1), IMAGE[:0], 7, None])
def test_non_image_array_raises(detector, array):
    with pytest.raises(PraeError, match="image"):
        detector(array)


def test_unfused_model_error_names_append():
    with pytest.raises(PraeError, match="prae-deploy append"):
        Detector(demo.MODEL)


def test_preprocessing_matches_known_values():
    image = np.full((2, 4, 3), (10, 20, 30), np.uint8)
    preprocessing = Preprocessing((8, 8), mean=(1, 2, 3), std=(2, 2, 4))
    (tensor,), (transform,) = preprocess_images([image], preprocessing)
    assert (transform.size, transform.offset) == ((4, 8), (2, 0))
    assert tensor[:, 2, 0].tolist() == [14.5, 9, 1.75]
    assert tensor[:, 1, 0].tolist() == tensor[:, 6, 0].tolist() == [56.5, 56, 27.75]
    assert transform.map_boxes_to_image(np.float32([[2, 3, 99, 5]])).tolist() == [[1, 0.5, 4, 1.5]]


def test_masks_match_upsampled_prototypes():
    rng = np.random.default_rng(0)
    prototypes, coefficients = rng.normal(size=(4, 16, 16)), np.float32(rng.normal(size=(1, 4)))
    transform = LetterboxTransform.from_preprocessing((96, 128), Preprocessing((64, 64)))
    box = np.float32([[10, 20, 100, 90]])
    (mask,) = LazyMasks(coefficients, prototypes, box, transform, (64, 64)).to_array()
    logits = torch.tensor(np.tensordot(coefficients, prototypes, 1))[None]
    full_mask = torch.nn.functional.interpolate(logits, (128, 128), mode="bilinear")[0, 0, 16:-16]
    expected = np.zeros_like(mask)
    expected[20:90, 10:100] = full_mask[20:90, 10:100] > 0
    assert expected.any() and (mask != expected).mean() < 0.002


def test_rle_of_crop_matches_rle_of_full_mask():
    rng = np.random.default_rng(0)
    boxes = np.float32([[0, 0, 40, 30], [5, 0, 9, 30], [3, 4, 40, 30], [7, 7, 7, 9], [0, 0, 1, 1]])
    transform = LetterboxTransform.from_preprocessing((30, 40), Preprocessing((64, 64)))
    for bias in (-9, 0, 9):  # Empty, ragged and full.
        prototypes = np.float32(rng.normal(bias, 1, (1, 16, 16)))
        masks = LazyMasks(np.ones((5, 1), np.float32), prototypes, boxes, transform, (64, 64))
        for row, full_mask in enumerate(masks.to_array()):
            assert masks.encode_rle(row) == rle.encode(np.asfortranarray(full_mask, np.uint8))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif"])
def test_exif_orientation_is_applied_or_raises(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(IMAGE[::8, ::8]).save(path, exif=exif)
    if suffix == "avif" and orientation > 1:
        with pytest.raises(PraeError, match="ignores the rotation of an AVIF"):
            read_image(path)
    else:
        upright = np.asarray(ImageOps.exif_transpose(Image.open(path)), int)[..., ::-1]
        assert np.abs(read_image(path) - upright).mean() < 4
