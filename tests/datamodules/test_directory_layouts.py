"""Directory layouts are read as their owners meant them, or rejected with the key that resolves them."""

import gc

import pytest

from certlight.datamodules import DataSettings
from certlight.datamodules.sources.directory_layouts import list_directory
from certlight.datamodules.sources.format1_layouts import list_format1_directory
from certlight.datamodules.sources.listing import FileKind
from certlight.errors import InputError
from tests.helpers.directories import expand_braces, read_listing, write_files

TRAIN_TEST = "{train,test}:{cat,dog}"
THREE_SPLITS = "{train,val,test}:{cat,dog}"


def get_groups(listing):
    return {f"{entry.split}:{entry.label}" for entry in listing.entries}


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        ("{cat,dog}", ":{cat,dog}"),
        ("{training_set,test_set}/{cat,dog}", TRAIN_TEST),
        ("{Training Data,TestingData}/{cat,dog}", TRAIN_TEST),
        ("{entraînement,prueba}/{cat,dog}", TRAIN_TEST),
        ("{训练集,测试集}/{cat,dog}", TRAIN_TEST),
        ("{train,holdout}/{cat,dog}", TRAIN_TEST),
        ("{train,eval}/{cat,dog}", TRAIN_TEST),
        ("{train,dev,eval}/{cat,dog}", THREE_SPLITS),
        ("{train,eval,test}/{cat,dog}", THREE_SPLITS),
        ("{seg_train/seg_train,seg_test/seg_test}/{cat,dog}", TRAIN_TEST),
        ("archive/pets/{train,test}/{cat,dog}; archive/README.md", TRAIN_TEST),
        ("archive/{cat,dog}", ":{cat,dog}"),
        ("{cat,dog}/{train,test}", TRAIN_TEST),
        ("cat/cat_{train,test}; dog/dog_{train,test}", TRAIN_TEST),
        ("{car,train}/{train,test}", "{train,test}:{car,train}"),
        ("{train,test}/{cat,dog}/images", TRAIN_TEST),
        ("train/{cat,dog}", "train:{cat,dog}"),
        ("{car,train}", ":{car,train}"),
        ("{car,bus,train}/images", ":{car,bus,train}"),
        ("{train,test}/{car,train}", "{train,test}:{car,train}"),
        ("{bullet train,test tube,cat}", ":{bullet train,test tube,cat}"),
        ("{valid,invalid}", ":{valid,invalid}"),
        ("{o,oval,contest,con}", ":{o,oval,contest,con}"),
        ("{traindir,test_photos}/{cat,dog}", TRAIN_TEST),
        ("{cat,dog}/{train,test}_{1,2}.png", TRAIN_TEST),
        ("train/train_{1,2}.png; tube/test_tube_{1,2}.png; car", ":{train,tube,car}"),
        ("cat/{video1,video2}; dog/{video3,video4}", ":{cat,dog}"),
    ],
)
def test_list_directory_reads_clear_layouts(patterns, expected, tmp_path):
    write_files(tmp_path, patterns)
    assert get_groups(read_listing(tmp_path)) == set(expand_braces(expected))


@pytest.mark.parametrize(
    ("patterns", "cause", "settings", "expected"),
    [
        (
            "{lernen,pruefen}/{cat,dog}",
            "pruefen",
            {"train_directory": "lernen", "test_directory": "pruefen"},
            TRAIN_TEST,
        ),
        ("{train,pruefen}/{cat,dog}", "pruefen", {"test_directory": "pruefen"}, TRAIN_TEST),
        ("{train,test,holdout}/{cat,dog}", "holdout", {"validation_directory": "holdout"}, THREE_SPLITS),
        ("{train,test,test_noisy}/{cat,dog}", "test_noisy", {"ignore": "test_noisy"}, TRAIN_TEST),
        (
            "fold{1,2,3}/{cat,dog}",
            "fold1",
            {"train_directory": ["fold1", "fold2"], "test_directory": "fold3"},
            TRAIN_TEST,
        ),
        ("{cat,dog}/{a,b}", "cat", {"train_directory": "*/a", "test_directory": "*/b"}, TRAIN_TEST),
        ("{cat,dog}/{day,night}", "night", {"class_directory": "*"}, ":{cat,dog}"),
        ("{train,test}/{north,south}/{cat,dog}", "north", {"class_directory": "*/*/*"}, TRAIN_TEST),
        ("train/{cat,dog}; test", "test", {"ignore": "test"}, "train:{cat,dog}"),
        ("train/{cat,dog}; test/images", "test", {"ignore": "test"}, "train:{cat,dog}"),
        ("train/{cat,dog}; test/unknown", "test", {"ignore": "test"}, "train:{cat,dog}"),
        ("{train,test}/{cat,dog}; extra", "extra", {"ignore": "extra"}, TRAIN_TEST),
        ("{train,test}/{cat,dog}; preview.png", "preview.png", {"ignore": "preview.png"}, TRAIN_TEST),
        ("{cat,dog}; loose.png", "loose.png", {"ignore": "*.png"}, ":{cat,dog}"),
        ("{cat,dog}; test/{cat,dog}", "cat", {"train_directory": ".", "test_directory": "test"}, TRAIN_TEST),
        ("{cat,dog}; more/{cat,dog}", "more", {"ignore": "more"}, ":{cat,dog}"),
        ("{cat,dog}; cat/test", "test", {"ignore": "**/test"}, ":{cat,dog}"),
        ("{cat,dog,test}", "test", {"class_directory": "*"}, ":{cat,dog,test}"),
        ("{train,test}", "test", {"class_directory": "*"}, ":{train,test}"),
        ("pets/{cat,dog}; docs", "pets", {"ignore": "docs"}, ":{cat,dog}"),
        ("fold{1,2}/{train,test}/{cat,dog}", "fold2", {"ignore": "fold2"}, TRAIN_TEST),
        ("{cat,dog}; splits.yaml", "splits.yaml", {"ignore": "splits.yaml"}, ":{cat,dog}"),
        ("{cat,dog}; {cat,dog}/test_1.png", "test_1.png", {"file_name_splits": True}, TRAIN_TEST),
        ("{cat,dog}; {cat,dog}/test_1.png", "test_1.png", {"file_name_splits": False}, ":{cat,dog}"),
        ("{cat,dog}; cat/test_cats; dog/test_dogs", "test_cats", {"ignore": "*/test_*"}, ":{cat,dog}"),
        ("seen/{cat,dog}; unseen/{car,bus}", "unseen", {"ignore": "unseen"}, ":{cat,dog}"),
        ("{cat,dog,my_test}", "my_test", {"ignore": "my_test"}, ":{cat,dog}"),
        (
            "{cat,dog}{,_test}",
            "cat_test",
            {"train_directory": ["cat", "dog"], "test_directory": "*_test"},
            TRAIN_TEST,
        ),
        ("{train,test}{cat,dog}", "testcat", {"train_directory": "train*", "test_directory": "test*"}, TRAIN_TEST),
        (
            "{hill,valley}_{train,test}",
            "hill_test",
            {"train_directory": "*_train", "test_directory": "*_test"},
            "{train,test}:{hill,valley}",
        ),
        ("{cat,dog}; splits.xlsx", "splits.xlsx", {"ignore": "splits.xlsx"}, ":{cat,dog}"),
    ],
)
def test_list_directory_names_the_key_that_resolves_an_ambiguity(patterns, cause, settings, expected, tmp_path):
    write_files(tmp_path, patterns)
    with pytest.raises(InputError) as error:
        read_listing(tmp_path)
    message = str(error.value).removeprefix(f"In {tmp_path}")
    assert cause in message
    assert all(f"data.{key}" in message for key in settings)
    assert get_groups(read_listing(tmp_path, **settings)) == set(expand_braces(expected))


def test_list_directory_accepts_split_words_that_data_classes_lists(tmp_path):
    write_files(tmp_path, "{train,test}")
    assert get_groups(read_listing(tmp_path, classes=["test", "train"])) == {":test", ":train"}


def test_list_directory_reads_a_split_with_one_class(tmp_path):
    write_files(tmp_path, "train/{cat,dog}; test/cat")
    assert get_groups(read_listing(tmp_path)) == {"train:cat", "train:dog", "test:cat"}


def test_list_directory_reports_origins_and_skipped_files(tmp_path):
    write_files(tmp_path, "{training_set,test_set}/{cat,dog}; extra; notes.md")
    listing = read_listing(tmp_path, ignore="extra")
    assert listing.origins == {"train": "directory training_set", "test": "directory test_set"}
    assert listing.label_origin == "class directories"
    assert sorted(listing.skipped.values()) == [["extra/"], ["notes.md"]]


def test_list_directory_skips_hidden_and_unrelated_files(tmp_path):
    write_files(tmp_path, "{train,test}/{cat,dog}")
    expected = read_listing(tmp_path).entries
    paths = [".DS_Store", "README.txt", "train/Thumbs.db", "train/cat/._0.png", "train/cat/notes.txt"]
    paths += ["train/.ipynb_checkpoints/0.png", "__MACOSX/train/cat/0.png", "test/empty/desktop.ini"]
    write_files(tmp_path, "LICENSE.txt", dict.fromkeys(paths, "café".encode("cp1252")))
    assert read_listing(tmp_path).entries == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"train_directory": "absent"},
        {"class_directory": "*/*/*"},
        {"label_table": "absent.csv"},
        {"label_column": "label"},
        {"split_values": {"test": "a"}},
        {"skip_unlisted": True},
        {"file_name_splits": True},
        {"ignore": "absent"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_list_directory_rejects_a_key_that_cannot_apply(settings, tmp_path):
    write_files(tmp_path, "{cat,dog}")
    with pytest.raises(InputError, match=f"data.{next(iter(settings))}"):
        read_listing(tmp_path, **settings)


def test_list_directory_skips_links_to_parent_directories(tmp_path):
    write_files(tmp_path / "data", "{cat,dog}")
    write_files(tmp_path, "outside")
    for name, target in (("root", ".."), ("above", "../.."), ("self", "self")):
        (tmp_path / "data" / "cat" / name).symlink_to(target)
    assert len(read_listing(tmp_path / "data").entries) == 4


def test_list_directory_rejects_mutually_linked_directories(tmp_path):
    write_files(tmp_path, "class{0,1,2,3,4,5,6,7,8,9}")
    for source in range(10):
        for target in range(10):
            (tmp_path / f"class{source}" / f"link{target}").symlink_to(f"../class{target}")
    with pytest.raises(InputError, match="symbolic links"):
        read_listing(tmp_path)


def test_list_directory_rejects_one_directory_in_two_splits(tmp_path):
    write_files(tmp_path, "train/{cat,dog}")
    (tmp_path / "test").symlink_to("train")
    with pytest.raises(InputError, match="same directory"):
        read_listing(tmp_path)


def test_list_directory_reads_audio_by_the_same_rules(tmp_path):
    write_files(tmp_path, "{training_set,test_set}/{cat,dog}/0.wav; cover.png")
    listing = list_directory(tmp_path, DataSettings(), FileKind("clip", {".wav"}))
    assert get_groups(listing) == set(expand_braces(TRAIN_TEST))


@pytest.mark.parametrize("list_samples", [read_listing, list_format1_directory])
def test_listing_reads_tiny_imagenet(list_samples, tmp_path):
    tables = {"val/val_annotations.txt": "0.png\tcat\t0\t0\t7\t7\n1.png\tdog\t0\t0\t7\t7\n", "wnids.txt": "cat\ndog\n"}
    tables["train/cat/cat_boxes.txt"] = "0.png\t0\t0\t7\t7\n1.png\t1\t1\t7\t7\n"
    write_files(tmp_path, "train/{cat,dog}/images; {val,test}/images", tables)
    assert get_groups(list_samples(tmp_path)) == set(expand_braces("{train,val}:{cat,dog}"))


@pytest.mark.parametrize(
    ("patterns", "tables", "expected"),
    [
        ("{train,eval}/{cat,dog}", {}, "train:{cat,dog}"),
        ("{training_set,test_set}/{cat,dog}", {}, ":{training_set,test_set}"),
        ("{a,b}", {"metadata.csv": "file,label\na/0.png,cat\n"}, ":{a,b}"),
        ("images", {"labels.csv": "file,label,subset\n0.png,cat,train\n1,dog,test\n"}, ":{cat,dog}"),
        ("test/images", {"test/any.csv": "id;class\n0;cat\n"}, "test:cat"),
    ],
)
def test_format1_listing_keeps_the_rules_of_format_1(patterns, tables, expected, tmp_path):
    write_files(tmp_path, patterns, tables)
    assert get_groups(list_format1_directory(tmp_path)) == set(expand_braces(expected))


def test_list_directory_enables_garbage_collection_again_after_an_error(tmp_path):
    with pytest.raises(InputError, match="no images"):
        read_listing(tmp_path)
    assert gc.isenabled()
