import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fedml_filterfl.core.errors import InputError
from fedml_filterfl.data import base, folders, images
from tests.data import miniatures as mini

PICTURE = np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)
GREY = PICTURE[:, :, 0]


@pytest.fixture
def root(tmp_path):
    return mini.class_folders(tmp_path / "mes données", size=(12, 8))


def load(root, **values):
    return mini.load("image_folder", root, **values)


def first_image(root, name, image, **options):
    """Put an image in the place of the first one, and return what is loaded, as (H, W, 3)."""
    (root / "train" / "a" / "0.png").unlink()
    mini.save(root / "train" / "a" / f"0{name}", image, **options)
    return load(root).train_images[0].permute(1, 2, 0).numpy()


def test_a_clean_folder(root):
    data = load(root)
    assert (data.shape, list(data.names), data.augment) == ((3, 8, 12), ["a", "b", "c"], None)
    assert mini.agrees(data)
    assert data.mean == pytest.approx(np.array(mini.colour(1)) / 255, abs=1e-4)


@pytest.mark.parametrize("name", [".PNG", " é (1).Bmp", ".TIFF", ".ppm", ".WebP"])
def test_any_name_and_format_gives_the_same_pixels(root, name):
    assert (first_image(root, name, Image.fromarray(PICTURE), lossless=True) == PICTURE).all()


@pytest.mark.parametrize(
    ("name", "image"),
    [
        (".png", Image.fromarray(GREY)),
        (".png", Image.fromarray(GREY).convert("LA")),
        (".gif", Image.fromarray(GREY).convert("P")),
        (".png", Image.fromarray(GREY.astype(np.uint16) * 257)),
        (".tif", Image.fromarray(GREY.astype(np.uint16) * 257)),
        (".pgm", Image.fromarray(GREY.astype(np.uint16) * 257)),
    ],
)
def test_grey_and_16_bit_images_among_colour_ones(root, name, image):
    assert (first_image(root, name, image) == GREY[:, :, None]).all()


@pytest.mark.parametrize(("name", "mode"), [(".png", "P"), (".png", "RGBA"), (".tif", "CMYK")])
def test_other_colour_modes(root, name, mode):
    image = Image.fromarray(PICTURE)
    image = image.quantize() if mode == "P" else image.convert(mode)
    palette = np.reshape(image.getpalette() or [], (-1, 3))  # quantising may merge colours
    expected = palette[np.asarray(image)] if mode == "P" else PICTURE
    assert (first_image(root, name, image) == expected).all()


def test_transparent_parts_are_white_whatever_they_hide(root):
    alpha = np.where(GREY > 128, 255, 0).astype(np.uint8)[:, :, None]
    loaded = first_image(root, ".png", Image.fromarray(np.dstack([PICTURE, alpha])))
    assert (loaded == np.where(alpha, PICTURE, 255)).all()


@pytest.mark.parametrize(("name", "tolerance"), [(".png", 0), (".tif", 0), (".JPG", 4)])
def test_exif_rotation_is_applied(root, name, tolerance):
    exif = Image.Exif()
    exif[0x0112] = 6
    sideways = Image.fromarray(np.rot90(GREY))
    loaded = first_image(root, name, sideways, exif=exif, **{"quality": 100} if tolerance else {})
    assert np.abs(loaded.astype(int) - GREY[:, :, None]).max() <= tolerance


@pytest.mark.parametrize("name", [".png", ".tif", ".jpg"])
def test_the_usual_size_is_the_upright_one(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 8
    path = mini.save(tmp_path / f"photo{name}", mini.flat(0, (8, 12)), exif=exif)
    assert images.usual_size([str(path)]) == (12, 8)


def test_an_all_grey_set_has_one_channel_however_it_is_stored(root):
    for number, path in enumerate(root.rglob("*.png")):
        Image.fromarray(GREY).convert(["L", "RGB", "P"][number % 3]).save(path)
    data = load(root)
    assert data.shape == (1, 8, 12)
    assert (data.train_images == torch.tensor(GREY)).all()


def test_hidden_and_stray_files_change_nothing(root):
    clean = load(root)
    for name in [
        *("train/.DS_Store", "train/labels.csv", "train/cover.png", "test/a/Thumbs.db"),
        *("train/a/._0.png", "train/a/notes.txt", "train/a/.ipynb_checkpoints/0.png"),
        *("train/.git/x.png", "train/__MACOSX/a/0.png", "README.md"),
    ]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("not an image")
    data = load(root)
    assert torch.equal(data.train_images, clean.train_images)
    assert (data.names, len(data.test_labels)) == (clean.names, 3)


def test_splits_in_any_case_with_nested_and_linked_folders(root, tmp_path):
    (root / "train").rename(root / "Train")
    (root / "Train" / "b").rename(tmp_path / "elsewhere")
    (root / "Train" / "b").symlink_to(tmp_path / "elsewhere")
    mini.save(root / "Train" / "c" / "day 2" / "x.png", mini.flat(2, (12, 8)))
    data = load(root)
    assert data.train_labels.bincount().tolist() == [4, 4, 5]
    assert mini.agrees(data)


def test_numbered_classes_are_in_order_of_number(tmp_path):
    assert mini.agrees(load(mini.class_folders(tmp_path, [*map(str, range(12))], each=1)))


def test_an_accent_is_one_class_in_both_unicode_forms(tmp_path):
    root = mini.class_folders(tmp_path / "set", ["a", "été"])
    (root / "test" / "été").rename(root / "test" / unicodedata.normalize("NFD", "été"))
    assert load(root).test_labels.tolist() == [0, 1]


def test_a_class_without_test_images_shifts_no_label(root):
    shutil.rmtree(root / "test" / "a")
    data = load(root)
    assert data.test_labels.tolist() == [1, 2]
    assert mini.agrees(data)
    assert "no test images of the class 'a'" in data.cautions[0]


def test_odd_sizes_follow_the_majority_and_no_majority_needs_image_size(root):
    mini.save(root / "train" / "a" / "0.png", mini.flat(0, (100, 7)))
    assert load(root).shape == (3, 8, 12)
    for side, path in enumerate(sorted(root.rglob("*.png")), start=5):
        Image.open(path).resize((side, 600)).save(path)
    with pytest.raises(InputError, match=r"15 sizes .* Set image_size"):
        load(root)
    data = load(root, image_size=16)
    assert data.shape == (3, 16, 16)
    assert mini.agrees(data)


def cut_short(path):
    Image.fromarray(PICTURE).save(path)
    path.write_bytes(path.read_bytes()[:-60])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda r: (r / "train" / "d").mkdir(), "class 'd' .* no training images"),
        (lambda r: shutil.rmtree(r / "train" / "b"), "'b' .* test images but no training"),
        (lambda r: shutil.rmtree(r / "test"), "needs train/<class>/ and test/<class>/"),
        (lambda r: shutil.rmtree(r), "needs train/<class>/ and test/<class>/"),
        (lambda r: [p.unlink() for p in r.glob("test/*/*")], "no test images"),
        (lambda r: (r / "test/a/x.jpg").touch(), "x.jpg is damaged"),
        (lambda r: (r / "test/a/x.HEIC").write_text("photo"), "x.HEIC is damaged, or is none of"),
        (lambda r: cut_short(r / "test/a/x.png"), "x.png.*truncated"),
        (lambda r: cut_short(r / "test/a/x.jpg"), "x.jpg.*truncated"),
        (lambda r: Image.new("F", (12, 8)).save(r / "test/a/x.tif"), "x.tif.*neither 8-bit"),
        (lambda r: (r / "test/a/x.png").symlink_to("gone"), "x.png is a broken link"),
        (lambda r: (r / "test/a/loop").symlink_to("."), "loop is a link to a folder"),
        (lambda r: (r / "test/a/x.ppm").write_text("P6 9000 9000 255 "), "x.ppm.*64,000,000"),
        (lambda r: (r / "test/a/x.ppm").write_text("P6 90000 90000 255 "), "x.ppm.*exceeds"),
    ],
)
def test_a_fault_is_named(root, spoil, message):
    spoil(root)
    with pytest.raises(InputError, match=message):
        load(root)


def test_limits_are_enforced_before_decoding(root, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "as_rgb", pytest.fail)
    with pytest.raises(InputError, match=r"512 pixels a side .* image_size"):
        load(mini.class_folders(tmp_path / "wide", each=1, size=(513, 4)))
    monkeypatch.setattr(base, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="15 images of 12×8"):
        load(root)
    monkeypatch.setattr(folders, "MAX_IMAGES", 11)
    with pytest.raises(InputError, match="limit of 11 images"):
        load(root)


@pytest.mark.parametrize(
    ("name", "format"), [("", "PNG"), (".dat", "BMP"), (".txt", "PNG"), (".tga", "TGA")]
)
def test_an_image_is_read_whatever_its_name(root, name, format):
    assert (first_image(root, name, Image.fromarray(PICTURE), format=format) == PICTURE).all()


def test_what_is_not_read_is_named_but_for_clutter(root):
    for name in ("loose.png", "a/.hidden.png"):
        shutil.copy(root / "train/a/0.png", root / "train" / name)
    for name in ("scan.npy", "notes.txt", "Thumbs.db", ".DS_Store"):
        (root / "train/b" / name).write_text("no image")
    (root / "test/c/more").symlink_to("nowhere")
    [caution] = load(root).cautions
    assert caution.partition(": ")[2] == (
        "train/a/.hidden.png, train/b/scan.npy, train/loose.png, test/c/more."
    )
    (root / "train/d").symlink_to("nowhere")
    with pytest.raises(InputError, match="train/d is a broken link"):
        load(root)
