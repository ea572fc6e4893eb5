import gzip

import numpy as np
import pytest

from minigpt import MiniGPTError
from minigpt.lessons.idx import read_images


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


LABELS = np.array([3, 200] * 30)
IMAGES = np.random.default_rng(0).integers(50, size=(60, 9, 17))
IMAGES[::2, 4] = IMAGES[1::2, :, 8] = 255  # a horizontal or a vertical bar


def test_lenet_classifies_held_out_digits(lesson):
    assert lesson("digits")["accuracy"] > 0.88


def test_blur_reduces_accuracy(lesson):
    sharp, *_, blurred = lesson("digits")["blur"]
    assert sharp["accuracy"] > 0.88
    assert blurred["accuracy"] < 0.4


def test_embedding_knn_accuracy_exceeds_pixel_knn_accuracy(lesson):
    findings = lesson("digits")["neighbours"]
    assert findings["last hidden layer"] > findings["pixels"] + 0.05


def test_trains_on_user_images_of_any_size_and_labels(lesson, tmp_path):
    (tmp_path / "labels").write_bytes(encode_idx(LABELS))
    (tmp_path / "images.gz").write_bytes(gzip.compress(encode_idx(IMAGES)))
    findings = lesson("digits", data=[tmp_path / "labels", tmp_path / "images.gz"])
    assert (findings["accuracy"], findings["held_out"]) == (1, 12)
    assert findings["blur"][0]["answer"] in (3, 200)


def test_read_images_deduplicates_archives_in_directory(tmp_path):
    for name, part in ("train", slice(20, None)), ("t10k", slice(20)):
        (tmp_path / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(encode_idx(IMAGES[part])))
        (tmp_path / f"{name}-images.idx3-ubyte").write_bytes(encode_idx(IMAGES[part]))
        (tmp_path / f"{name}-labels-idx1-ubyte.gz").write_bytes(encode_idx(LABELS[part]))  # as a browser unpacks it
    (tmp_path / "README").write_text("not images")
    images, labels = read_images([tmp_path])
    assert np.array_equal(images, IMAGES)
    assert np.array_equal(labels, LABELS)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([encode_idx(IMAGES)], "no idx file of labels"),
        ([encode_idx(LABELS)], "no idx file of images"),
        ([encode_idx(IMAGES), encode_idx(LABELS[1:])], r"\[60\] images but \[59\] labels"),
        ([encode_idx(IMAGES)[:-1]], "has 9,195 bytes, but its header specifies 9,196"),
        ([encode_idx(IMAGES)[:6]], "has 6 bytes"),
        ([gzip.compress(encode_idx(IMAGES))[:99]], "truncated gzip"),
        ([b"label,pixel\n"], "not an idx file"),
        ([b""], "not an idx file"),
        ([encode_idx(IMAGES[:0])], "has no values"),
        (
            [encode_idx(IMAGES), encode_idx(LABELS), encode_idx(IMAGES[:, 1:]), encode_idx(LABELS)],
            r"one size, not \[\(8, 17\), \(9, 17\)\]",
        ),
        ([encode_idx(IMAGES), encode_idx(0 * LABELS)], "50 images of 2 classes, not 60 of 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_invalid_idx_files(lesson, tmp_path, files, message):
    paths = [tmp_path / str(index) for index in range(len(files))]
    for path, contents in zip(paths, files, strict=True):
        path.write_bytes(contents)
    with pytest.raises(MiniGPTError, match=message):
        lesson("digits", data=paths)
