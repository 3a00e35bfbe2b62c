"""Tables give the labels and splits that their owners meant, or are rejected with the key that resolves them."""

import json

import pytest

from certlight.errors import InputError
from tests.helpers.directories import read_listing, write_files

INDICES = range(12)
TRAIN_INDICES = range(8)
TEST_INDICES = range(8, 12)
FLAT = "images/{index}.png"
BY_CLASS = "{label}/{index}.png"
BY_SPLIT = "{split}/{index}.png"


def get_fields(index):
    is_test = index in TEST_INDICES
    return {
        "index": index,
        "label": ("café", "dog")[index % 2],
        "class_index": index % 2,
        "split": "test" if is_test else "train",
        "is_test": int(is_test),
        "mark": "x" if is_test else "",
        "one_hot": ("1,0", "0,1")[index % 2],
        "group": "B" if is_test else "A",
        "third": index % 3,
        "part": index // 6,
    }


def format_rows(header, row, indices=INDICES):
    return header + "".join(row.format(**get_fields(index)) + "\n" for index in indices)


def write_dataset(root, layout, tables):
    write_files(root, "; ".join(layout.format(**get_fields(index)) for index in INDICES), tables)


def assert_entries(listing, layout, has_splits, indices=INDICES):
    rows = map(get_fields, indices)
    expected = [(layout.format(**row), row["label"], row["split"] if has_splits else "") for row in rows]
    assert [entry[:3] for entry in listing.entries] == sorted(expected)


LABELS = format_rows("file,label\n", "{index}.png,{label}")


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("labels.csv", "file,label,split\n", "images/{index}.png,{label},{split}"),
        ("labels.csv", "\ufeffLabel;File Name;Split;\r\n", '"{label}";{index}.PNG;{split};\r\n;;;\r'),
        ("labels.csv", "id\tclass\tsplit\n", " {index} \t{label} \t{split}"),
        ("labels.csv", "sep=,\npath,label,split\n", ".\\images\\{index}.png,{label},{split}"),
        ("labels.csv", "Pets,,\n\nfile,label,Usage\n", "/home/user/pets/images/{index}.png,{label},{split}ing"),
        ("metadata.tsv", "file_name\tlabel\tis_test\n", "{index}.png\t{label}\t{is_test}"),
        ("daten.csv", "Bild;Tierart;Teil\n", "{index}.png;{label};{split}"),
        ("labels.csv", ",image,class_id,class,subset\n", "{index},{index}.png,{class_index},{label},{split}"),
        ("annotations/all.txt", "", "images/{index}.png {label} {split}"),
        ("metadata.jsonl", "", '{{"file_name": "{index}.png", "label": "{label}", "set": "{split}"}}'),
    ],
)
def test_table_gives_labels_and_splits(name, header, row, tmp_path):
    write_dataset(tmp_path, FLAT, {name: format_rows(header, row)})
    assert_entries(read_listing(tmp_path), FLAT, has_splits=True)


def make_split_tables(header, row, train_name="train.csv", test_name="test.csv"):
    return {train_name: format_rows(header, row, TRAIN_INDICES), test_name: format_rows(header, row, TEST_INDICES)}


@pytest.mark.parametrize(
    ("layout", "tables", "has_splits"),
    [
        (FLAT, make_split_tables("id,label\n", "{index},{label}"), True),
        (FLAT, {"labels.csv": LABELS, **make_split_tables("", "{index}", "train.txt", "test.txt")}, True),
        (BY_CLASS, make_split_tables("", "{label}/{index}", "meta/train.txt", "meta/test.txt"), True),
        (BY_CLASS, {"testing_list.txt": format_rows("", BY_CLASS, TEST_INDICES)}, True),
        (BY_CLASS, {"splits.json": json.dumps({"train": list(TRAIN_INDICES), "test": list(TEST_INDICES)})}, True),
        (BY_CLASS, {"info.csv": format_rows("file,subset\n", "{index}.png,{split}")}, True),
        (BY_SPLIT, {"labels.csv": LABELS}, True),
        (FLAT, make_split_tables("file,label\n", "{index}.png,{label}", "train/a.csv", "test/a.csv"), True),
        (FLAT, {"_classes.csv": format_rows("filename, café, dog\n", "{index}.png,{one_hot}")}, False),
        ("batch_{group}/{index}.png", {"a.csv": format_rows("file,species\n", "{index}.png,{label}")}, False),
        (FLAT, {"labels.csv": LABELS, "predictions.csv": format_rows("file,label\n", "{index}.png,dog")}, False),
        (BY_SPLIT, make_split_tables("file,label\n", "{index}.png,{label}", "train/a.csv", "test/a.csv"), True),
        ("part_{part}/{index}.png", {"metadata.csv": LABELS}, False),
        (BY_CLASS, {"metadata.csv": LABELS}, False),
        (FLAT, {"labels.json": json.dumps({f"{index}.png": get_fields(index)["label"] for index in INDICES})}, False),
        (
            FLAT,
            {
                "labels.csv": format_rows(
                    "file,label,width,blur,text\n", "{index}.png,{label},3{third},0.{third},a {index}"
                )
            },
            False,
        ),
        (
            FLAT,
            {
                "labels.csv": LABELS,
                "credits.csv": format_rows("file,author,licence\n", "{index}.png,a{third},cc{part}"),
            },
            False,
        ),
        (BY_CLASS, {"credits.csv": format_rows("file,author,licence\n", "{index}.png,a{third},cc{part}")}, False),
        (FLAT, {"labels.csv": LABELS, "mapping.csv": "id,name\n0,café\n1,dog\n"}, False),
    ],
)
def test_tables_combine_with_directories(layout, tables, has_splits, tmp_path):
    write_dataset(tmp_path, layout, tables)
    assert_entries(read_listing(tmp_path), layout, has_splits)


def make_table(header, row):
    return {"labels.csv": format_rows(f"file,{header}\n", "{index}.png," + row)}


@pytest.mark.parametrize(
    ("layout", "tables", "cause", "settings", "has_splits"),
    [
        (
            FLAT,
            make_table("label,category", "{label},c{third}"),
            "category",
            {"label_column": "label", "split_column": "none"},
            False,
        ),
        (
            FLAT,
            make_table("species,site", "{label},s{third}"),
            "site",
            {"label_column": "species", "split_column": "none"},
            False,
        ),
        (
            FLAT,
            make_table("label,fold", "{label},{is_test}"),
            "fold",
            {"split_values": {"train": "0", "test": "1"}},
            True,
        ),
        (FLAT, make_table("label,fold", "{label},{third}"), "fold", {"split_column": "none"}, False),
        (
            FLAT,
            make_table("label,Teil", "{label},{group}"),
            "Teil",
            {"split_column": "Teil", "split_values": {"train": "A", "test": "B"}},
            True,
        ),
        (
            FLAT,
            make_table("label,reserved", "{label},{mark}"),
            "reserved",
            {"split_column": "reserved", "split_values": {"train": "", "test": "x"}},
            True,
        ),
        (FLAT, make_table("label,cv", "{label},{third}.0"), "cv", {"split_column": "none"}, False),
        (
            FLAT,
            make_split_tables("file,label\n", "{index}.png,{label}", "a/labels.csv", "b/labels.csv"),
            "b/labels.csv",
            {"split_values": {"train": "a/labels.csv", "test": "b/labels.csv"}},
            True,
        ),
        (
            BY_CLASS,
            {
                "images.txt": format_rows("", "10{index} " + BY_CLASS),
                "train_test_split.txt": format_rows("", "10{index} {is_test}"),
            },
            "train_test_split.txt",
            {"split_values": {"train": "0", "test": "1"}},
            True,
        ),
        (FLAT, make_table("label,split,fold", "{label},{split},{third}"), "fold", {"split_column": "split"}, True),
        (
            FLAT,
            make_split_tables("file,label\n", "{index}.png,{label}", "a.csv", "b.csv"),
            "b.csv",
            {"split_values": {"train": "a.csv", "test": "b.csv"}},
            True,
        ),
        (
            FLAT,
            make_split_tables("file,label\n", "{index}.png,{label}", "a.csv", "b.csv"),
            "b.csv",
            {"label_table": "*.csv"},
            False,
        ),
        (
            BY_CLASS,
            {"pruefung.txt": format_rows("", BY_CLASS, TEST_INDICES)},
            "pruefung",
            {"split_values": {"test": "pruefung"}},
            True,
        ),
        (
            BY_CLASS,
            {"patients.csv": "patient,split\na,train\nb,test\n"},
            "patients.csv",
            {"ignore": "patients.csv"},
            False,
        ),
        (BY_CLASS, make_table("label", "c{third}"), "dog", {"label_column": "none", "split_column": "none"}, False),
        ("{group}/{index}.png", {"labels.csv": LABELS}, "A, B", {"train_directory": "A", "test_directory": "B"}, True),
        ("{group}/{index}.png", {"labels.csv": LABELS}, "A, B", {"class_directory": "none"}, False),
        (FLAT, {"labels.csv": LABELS + "99.png,dog\n"}, "line 14", {"skip_missing": True}, False),
    ],
)
def test_ambiguous_table_names_the_key_that_resolves_it(layout, tables, cause, settings, has_splits, tmp_path):
    write_dataset(tmp_path, layout, tables)
    with pytest.raises(InputError) as error:
        read_listing(tmp_path)
    message = str(error.value).removeprefix(f"In {tmp_path}")
    assert cause in message
    assert f"data.{next(iter(settings))}" in message
    assert_entries(read_listing(tmp_path, **settings), layout, has_splits)


def test_unlisted_files_are_rejected_unless_skipped(tmp_path):
    write_dataset(tmp_path, FLAT, {"labels.csv": format_rows("file,label\n", "{index}.png,{label}", TRAIN_INDICES)})
    with pytest.raises(InputError, match=r"images/8\.png.*data\.skip_unlisted"):
        read_listing(tmp_path)
    listing = read_listing(tmp_path, skip_unlisted=True)
    assert_entries(listing, FLAT, has_splits=False, indices=TRAIN_INDICES)
    assert len(listing.skipped["not listed in a table"]) == len(TEST_INDICES)


def test_rows_of_ignored_files_and_sample_submissions_are_skipped(tmp_path):
    tables = make_split_tables("file,label\n", "{index}.png,{label}")
    tables["sample_submission.csv"] = format_rows("file,label\n", "{index}.png,0")
    write_dataset(tmp_path, BY_SPLIT, tables)
    assert_entries(read_listing(tmp_path, ignore="test"), BY_SPLIT, has_splits=True, indices=TRAIN_INDICES)


def test_split_values_can_ignore_rows(tmp_path):
    write_dataset(tmp_path, FLAT, make_table("label,split", "{label},{group}"))
    listing = read_listing(tmp_path, split_values={"train": "A", "ignore": "B"})
    assert_entries(listing, FLAT, has_splits=True, indices=TRAIN_INDICES)
    assert listing.origins == {"train": "rows of labels.csv with split = A"}


def test_equal_file_names_are_resolved_by_the_split_of_the_table(tmp_path):
    tables = {"train.csv": "file,label\n0.png,cat\n1.png,dog\n", "test.csv": "file,label\n0.png,dog\n1.png,cat\n"}
    write_files(tmp_path, "{train,test}", tables)
    assert read_listing(tmp_path).entries[0] == ("test/0.png", "dog", "test", True)


def test_rows_of_an_ignored_split_do_not_match_equal_file_names(tmp_path):
    tables = {"train.csv": "file,label\n0.png,cat\n1.png,dog\n", "test.csv": "file\n0.png\n1.png\n"}
    write_files(tmp_path, "{train,test}", tables)
    assert [entry.name for entry in read_listing(tmp_path, ignore="test").entries] == ["train/0.png", "train/1.png"]


def test_possible_split_column_is_rejected_in_a_training_table(tmp_path):
    write_dataset(tmp_path, FLAT, {"train.csv": format_rows("file,label,Teil\n", "{index}.png,{label},{group}")})
    with pytest.raises(InputError, match=r"Teil.*data\.split_column"):
        read_listing(tmp_path)


def test_label_that_is_called_train_is_not_a_split(tmp_path):
    write_files(tmp_path, "{car,train}", {"a.csv": "file,label\ncar/0,car\ncar/1,car\ntrain/0,train\ntrain/1,train\n"})
    assert {entry[1:3] for entry in read_listing(tmp_path).entries} == {("car", ""), ("train", "")}


@pytest.mark.parametrize(
    ("layout", "text", "cause"),
    [
        (FLAT, LABELS.encode("cp1252"), "UTF-8"),
        (FLAT, LABELS + "999.png,dog\n", "line 14: there is no image '999.png'"),
        (FLAT, LABELS + "0.png,dog\n", "line 14.*another label"),
        (FLAT, LABELS + "0.png,\n", "line 14 has no label"),
        (FLAT, LABELS.replace("0.png,café", "0.png,NaN"), "line 2 has no label"),
        (FLAT, format_rows("file,target\n", "{index}.png,0.{index}1", range(20)), "measurements"),
        (FLAT, LABELS + "0.png,café,3\n", "line 14 has more cells"),
        (FLAT, format_rows("file,label,Usage\n", "{index}.png,{label},{group}Test"), "ATest, BTest"),
        (BY_SPLIT, format_rows("file,label,split\n", "{index}.png,{label},train"), "in the test directory"),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(layout, text, cause, tmp_path):
    write_dataset(tmp_path, layout, {"labels.csv": text})
    with pytest.raises(InputError, match=cause):
        read_listing(tmp_path)


def test_test_table_with_one_label_is_rejected_as_a_placeholder(tmp_path):
    tables = {
        "train.csv": format_rows("file,label\n", "{index}.png,{class_index}", range(4)),
        "test.csv": format_rows("file,label\n", "{index}.png,0", range(4, 12)),
    }
    write_dataset(tmp_path, FLAT, tables)
    with pytest.raises(InputError, match=r"placeholder.*data\.label_table"):
        read_listing(tmp_path)
    assert len(read_listing(tmp_path, label_table="*.csv").entries) == len(INDICES)


@pytest.mark.parametrize("header", ["label,class_name", "class_id,class"])
def test_class_index_column_orders_the_class_names(header, tmp_path):
    write_files(tmp_path, "{0,1}.png", {"labels.csv": f"file,{header}\n0.png,1,cat\n1.png,0,dog\n"})
    listing = read_listing(tmp_path)
    assert listing.class_order == ["dog", "cat"]
    assert [entry.label for entry in listing.entries] == ["cat", "dog"]
