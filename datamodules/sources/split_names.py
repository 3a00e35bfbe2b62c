"""Decides which split a name stands for. Structure and values decide whether a name is a split at all."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

# `eval` and `holdout` are the test split unless another name is.
_WORDS = {
    "train": "train training trainings trn entrenamiento entrainement apprentissage treino treinamento "
    "addestramento trening обучение 训练 訓練 学習 학습 훈련",
    "val": "val valid validation validate dev validacion validacao validierung validierungs validazione "
    "валидация 验证 驗證 検証 검증",
    "test": "test tests testing tst teste prueba pruebas тест 测试 測試 テスト 테스트",
    "eval": "eval evaluation",
    "holdout": "holdout heldout",
}
# Words that name a container, and neither a class nor a split.
_GENERIC_WORDS = (
    *("data", "dataset", "set", "image", "images", "img", "imgs", "files", "audio", "wav", "daten", "集"),
    *("photos", "pictures", "pics", "dir"),
)
# Words that may follow a split word without a separator, as in `testlist`.
_SUFFIX_WORDS = (*_GENERIC_WORDS, "folder", "list")
_FILLER_WORDS = {*_SUFFIX_WORDS, "is", "in", "my", "split", "label", "labels"}
_NEGATIONS = {"no", "non", "not"}
# Words that say that something defines splits, but not which split is which.
_PARTITION_WORDS = {"split", "splits", "subset", "set", "fold", "folds", "kfold", "partition", "usage"}


def tokenize_name(name: str) -> list[str]:
    """Return the words of `name` in lower case, without accents, digits or punctuation."""
    decomposed = unicodedata.normalize("NFKD", name)
    text = "".join(character for character in decomposed if not unicodedata.combining(character))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).casefold()
    text = re.sub(r"(hold|held)[\W_]out", r"\1out", text)
    return re.findall(r"[^\W\d_]+", text)


_ROLES = {
    tokenize_name(word + suffix)[0]: role
    for role, words in _WORDS.items()
    for word in words.split()
    for suffix in ("", *_SUFFIX_WORDS)
}
_AFFIX = "(?:train|test|valid|val|eval)(?:ing|u?ation)?"
# A split word with a separator comes first, so that valley_train loses `train` and not `val`.
_AFFIX_PATTERNS = (rf"[\W_]+{_AFFIX}$", rf"^{_AFFIX}[\W_]+", f"^{_AFFIX}|{_AFFIX}$")


def get_split_role(name: str) -> str | None:
    """Return "train", "val", "test", "eval" or "holdout" if the words of `name` give exactly one of them."""
    tokens = tokenize_name(name)
    roles = {_ROLES[token] for token in tokens if token in _ROLES}
    return roles.pop() if len(roles) == 1 and _NEGATIONS.isdisjoint(tokens) else None


def is_split_name(name: str) -> bool:
    """Return whether `name` says nothing but a split, as `test_set` does and `test tube` does not."""
    has_other_words = any(token not in _ROLES and token not in _FILLER_WORDS for token in tokenize_name(name))
    return not has_other_words and get_split_role(name) is not None


def remove_split_affix(name: str) -> str:
    """Return `name` without the split word at its start or end: `cat` for cat_test and for traincat."""
    stems = (re.sub(pattern, "", name, count=1, flags=re.IGNORECASE) for pattern in _AFFIX_PATTERNS)
    return next((stem for stem in stems if stem != name), name)


def is_generic_name(name: str) -> bool:
    """Return whether `name` is that of a container, such as `images`."""
    return name.casefold() in _GENERIC_WORDS


def has_partition_word(name: str) -> bool:
    return not _PARTITION_WORDS.isdisjoint(tokenize_name(name))


def assign_splits(names: Iterable[str], configured: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the split of each of the sibling `names` whose split is certain.

    A name is omitted if it has no split word, or if another name claims the same split, as `PublicTest` and
    `PrivateTest` do. `configured` gives splits by lower-case name, and takes precedence.
    """
    configured = configured or {}
    splits = {}
    names_by_role: dict[str | None, list[str]] = {}
    for name in names:
        if name.casefold() in configured:
            splits[name] = configured[name.casefold()]
        else:
            names_by_role.setdefault(get_split_role(name), []).append(name)
    names_by_role.pop(None, None)
    claimed_splits = {*names_by_role, *splits.values()}
    has_other_test = not claimed_splits.isdisjoint({"test", "holdout"})
    eval_split = "val" if has_other_test else "test"
    for role, split in (("eval", eval_split), ("holdout", "test")):
        names_by_role.setdefault(split, []).extend(names_by_role.pop(role, []))
    configured_splits = set(splits.values())
    for claimed_split, claimants in names_by_role.items():
        is_only_claim = len({name.casefold() for name in claimants}) == 1 and claimed_split not in configured_splits
        if is_only_claim:
            splits |= dict.fromkeys(claimants, str(claimed_split))
    return splits
