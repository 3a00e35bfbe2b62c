"""The `data` section of a config."""

import reprlib
from dataclasses import dataclass, field

from certlight.errors import require

MAX_CLASSES = 100_000
MAX_IMAGE_SIZE = 4096
MAX_CROP = 256
# The value of `class_directory`, `label_table`, `label_column` or `split_column` that means that there is none.
NONE = "none"
# The keys of `split_values`, and the identifiers of those splits in a listing.
IGNORED_SPLIT = "ignore"
SPLIT_IDS = {"train": "train", "validation": "val", "test": "test", "ignore": IGNORED_SPLIT}
DIRECTORY_KEYS = {"train": "train_directory", "val": "validation_directory", "test": "test_directory"}
TABLE_KEYS = ("label_table", "file_column", "label_column", "split_column", "skip_unlisted", "skip_missing")
# The layout keys that also apply to an .npz file.
NPZ_LAYOUT_KEYS = ("split_values", "ignore")
LAYOUT_KEYS = (*DIRECTORY_KEYS.values(), "class_directory", "file_name_splits", *TABLE_KEYS, *NPZ_LAYOUT_KEYS)


@dataclass
class DataSettings:
    """The data source, and how it is read and batched.

    Args:
        source: embedded, mnist, fashion_mnist, cifar10, cifar100 or fsdd; the path of an .npz file or a directory, as
            it is or under `root`; or your own LightningDataModule or torch Dataset, as package.module.Class or
            file.py:Class.
        root: The directory in which data sets are stored, and to which they are downloaded.
        batch_size: Samples in one training batch, over all devices together.
        validation: The number of training samples that are held out for checkpoint selection, if the source has no
            validation split. By default a twentieth, and at most 1,000.
        crop: Augmentation: shift each image by up to this many pixels, padding with zeros. At most 256.
        flip: Augmentation: mirror half of the images.
        classes: The class names in the order of the logits, or their number. By default those found in the data.
        image_size: Image directories: the size, or [height, width], to which images are resized and center-cropped.
            By default their most frequent size, or 224 if that exceeds 320. At most 4,096.
        channels: Image directories: 3 (the default) for color, 1 for grayscale.
        test_fraction: Sources with no test split: the fraction that is held out for testing. By default 0.2; or all
            samples when evaluating a network that was trained elsewhere.
        workers: Loader processes for each device, for data that is streamed.
        args: Arguments for your own LightningDataModule or Dataset. For fsdd, `label` is digit or speaker.
        audio: Read a directory's WAV and FLAC files, not its images. A waveform threat implies it.
        sample_rate: Audio: clips are resampled to this rate, in Hz. By default their most frequent rate.
        seconds: Audio: clips are padded or truncated at the end to this duration. By default that of the longest.
        train_directory: The directory of the training split, relative to `source`: a path, a glob pattern such as
            */train, or a list of them. `.` is the source itself. By default it is detected.
        validation_directory: The directory of the validation split, in the same form.
        test_directory: The directory of the test split, in the same form.
        class_directory: The class directories, in the same form, as in */*; or none, if the directories have no
            meaning because a table gives the labels. By default they are detected.
        file_name_splits: Whether file names such as test_001.png give the splits, where no directory or table does. If
            true, names without a split word are training data. By default they are used if every name has such a word.
        label_table: The CSV, TSV, JSON or text file that lists the samples, relative to `source`: a path, a glob
            pattern or a list of them; or none, to read no table. By default the tables whose values name the files.
        file_column: The table column that names the files. Without a header, columns are numbered from 1.
        label_column: The table column that holds the labels; or none, to take them from the class directories.
        split_column: The table column that holds the splits; or none, if no column does.
        skip_unlisted: Skip the files that no table lists or labels. By default they are an error.
        skip_missing: Skip the table rows that name no existing file. By default they are an error.
        split_values: The split column values, table file names or .npz array names that belong to each split, as in
            {train: [0, 1, 2], validation: 3, test: 4, ignore: 5}. By default words such as train and test decide.
        ignore: Directories, files and tables that are not read, as paths or glob patterns relative to `source`; or
            arrays of an .npz file.
        allow_overlap: Treat equal inputs as independent observations, as rows of a table may be: keep training samples
            that equal a validation or test sample. By default they are not trained on.
        split_version: The rules by which the source is read and split: 2, or 1 for those of certlight 0.3.0, which
            split by file name and position. By default those of the run that is resumed or evaluated, and otherwise 2.
    """

    source: str = "embedded"
    root: str = "data"
    batch_size: int = 128
    validation: int | None = None
    crop: int = 0
    flip: bool = False
    classes: int | list[str] | None = None
    image_size: int | list[int] | None = None
    channels: int | None = None
    test_fraction: float | None = None
    workers: int = 2
    args: dict = field(default_factory=dict)  # type: ignore[type-arg]
    audio: bool = False
    sample_rate: int | None = None
    seconds: float | None = None
    train_directory: list[str] | str | None = None
    validation_directory: list[str] | str | None = None
    test_directory: list[str] | str | None = None
    class_directory: list[str] | str | None = None
    file_name_splits: bool | None = None
    label_table: list[str] | str | None = None
    file_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    skip_unlisted: bool = False
    skip_missing: bool = False
    split_values: dict[str, list[str] | str] | None = None
    ignore: list[str] | str | None = None
    allow_overlap: bool = False
    split_version: int | None = None

    def __post_init__(self) -> None:
        require(self.batch_size >= 1, f"data.batch_size must be >= 1; got {self.batch_size}.")
        require(0 <= self.crop <= MAX_CROP, f"data.crop must be in [0, {MAX_CROP}]; got {self.crop}.")
        require(self.workers >= 0, f"data.workers must be >= 0; got {self.workers}.")
        require((self.validation or 0) >= 0, f"data.validation must be >= 0; got {self.validation}.")
        require(
            self.sample_rate is None or 1000 <= self.sample_rate <= 192_000,
            f"data.sample_rate must be in [1000, 192000]; got {self.sample_rate}.",
        )
        require(self.seconds is None or 0 < self.seconds <= 60, f"data.seconds must be in (0, 60]; got {self.seconds}.")
        require(self.channels in (None, 1, 3), f"data.channels must be 1 or 3; got {self.channels}.")
        require(
            self.test_fraction is None or 0 < self.test_fraction <= 1,
            f"data.test_fraction must be in (0, 1]; got {self.test_fraction}.",
        )
        require(self.split_version in (None, 1, 2), f"data.split_version must be 1 or 2; got {self.split_version}.")
        self._validate_image_size()
        self._validate_classes()
        self.get_splits_by_value()

    @property
    def class_names(self) -> list[str] | None:
        return [str(label) for label in range(self.classes)] if isinstance(self.classes, int) else self.classes

    def get_configured_layout_keys(self) -> list[str]:
        """Return the names in `LAYOUT_KEYS` that are set."""
        return [key for key in LAYOUT_KEYS if getattr(self, key)]

    def get_splits_by_value(self) -> dict[str, str]:
        """Return the split (a value of `SPLIT_IDS`) of each value in `split_values`, keyed in lower case."""
        splits_by_value: dict[str, str] = {}
        for name, values in (self.split_values or {}).items():
            require(name in SPLIT_IDS, f"The keys of data.split_values must be in {list(SPLIT_IDS)}; got '{name}'.")
            for value in to_list(values):
                split = splits_by_value.setdefault(value.casefold(), SPLIT_IDS[name])
                require(split == SPLIT_IDS[name], f"data.split_values assigns '{value}' to two splits.")
        return splits_by_value

    def _validate_image_size(self) -> None:
        if self.image_size is None:
            return
        sizes = [self.image_size, self.image_size] if isinstance(self.image_size, int) else self.image_size
        require(
            len(sizes) == 2 and all(1 <= size <= MAX_IMAGE_SIZE for size in sizes),
            f"data.image_size must be a size or [height, width], each in [1, {MAX_IMAGE_SIZE}]; "
            f"got {reprlib.repr(self.image_size)}.",
        )

    def _validate_classes(self) -> None:
        if self.classes is None:
            return
        class_count = self.classes if isinstance(self.classes, int) else len(self.classes)
        require(
            2 <= class_count <= MAX_CLASSES, f"data.classes must give 2 to {MAX_CLASSES:,} classes; got {class_count}."
        )
        if not isinstance(self.classes, int):
            require(
                len(set(self.classes)) == class_count,
                f"data.classes must not repeat a name; got {reprlib.repr(self.classes)}.",
            )


def to_list(value: list[str] | str | None) -> list[str]:
    """Return the items of a setting that takes one string or a list of strings."""
    if value is None:
        return []
    return [str(item) for item in value] if isinstance(value, list | tuple) else [str(value)]
