"""The forms in which `evaluate` and `evaluate_grid` accept data, attacks and certifiers."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from certlight import Joint, Linf, evaluate
from certlight.attacks import FGSM, PGD, JointPGD
from certlight.certifiers import IBP, AlphaCROWN
from certlight.errors import InputError
from certlight.evaluation import evaluate_grid
from certlight.evaluation.batching import iterate_batches

THREAT = Linf(0.02)


class IntegerLabelDataset(Dataset):
    def __init__(self, x, y):
        self.x = x
        self.y = y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], int(self.y[index])


class StreamedItems(IterableDataset):
    def __init__(self, items):
        self.items = list(items)

    def __iter__(self):
        return iter(self.items)


DATA_FORMS = {
    "pair": lambda x, y: (x, y),
    "pair in a list": lambda x, y: [x, y],
    "numpy pair": lambda x, y: (x.numpy(), y.numpy()),
    "list of two batches": lambda x, y: [(x[:2], y[:2]), (x[2:], y[2:])],
    "tuple of two batches": lambda x, y: ([x[:2], y[:2]], [x[2:], y[2:]]),
    "empty first batch": lambda x, y: [(x[:0], y[:0]), (x, y)],
    "generator": lambda x, y: zip(x.split(5), y.split(5), strict=True),
    "loader": lambda x, y: DataLoader(TensorDataset(x, y), 5),
    "tensor dataset": TensorDataset,
    "dataset with integer labels": IntegerLabelDataset,
    "list of samples": lambda x, y: list(zip(x, y.tolist(), strict=True)),
    "streamed samples": lambda x, y: StreamedItems(zip(x, y, strict=True)),
    "streamed batches": lambda x, y: StreamedItems(zip(x.split(5), y.split(5), strict=True)),
}


@pytest.fixture
def problem():
    network = nn.Linear(20, 5)
    x = torch.rand(12, 20)
    return network, x, network(x).argmax(1)


@pytest.mark.parametrize("form", DATA_FORMS)
def test_evaluate_gives_equal_results_for_each_data_form(form, problem):
    network, x, y = problem
    expected = evaluate(network, [(x, y)], THREAT, attacks=[FGSM()], certifiers=[IBP()])
    result = evaluate(network, DATA_FORMS[form](x, y), THREAT, attacks=[FGSM()], certifiers=[IBP()])
    assert result.verdicts == expected.verdicts
    torch.testing.assert_close(result.margins, expected.margins)


@pytest.mark.parametrize("form", ["pair", "tensor dataset"])
@pytest.mark.parametrize(
    ("shape", "batch_size", "expected"),
    [((1100, 2), None, [500, 500, 100]), ((3, 1 << 21), None, [2, 1]), ((7, 2), 3, [3, 3, 1]), ((2, 2), None, [2])],
)
def test_iterate_batches_divides_large_data(shape, batch_size, expected, form):
    data = DATA_FORMS[form](torch.zeros(shape), torch.zeros(shape[0], dtype=torch.long))
    assert [len(x) for x, _ in iterate_batches(data, batch_size)] == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.zeros(2, 20), "batches must be"),
        (None, "batches must be"),
        ((torch.zeros(3, 20), torch.zeros(2)), "same length"),
        ([(torch.zeros(3, 20), torch.zeros(2))], "same length"),
        ([{"image": torch.zeros(20), "label": 0}], "pair; got dict"),
        (IntegerLabelDataset(["a.png"], [0]), "got str"),
        (IntegerLabelDataset([torch.zeros(20), torch.zeros(21)], [0, 0]), "must have the shape"),
        (TensorDataset(torch.zeros(2, 20), torch.eye(2)), "one class index"),
        ([(torch.zeros(20), "cat")], "integer class indices"),
    ],
)
def test_evaluate_rejects_invalid_data(data, message):
    with pytest.raises(InputError, match=message):
        evaluate(nn.Linear(20, 5), data, THREAT)


def test_evaluate_accepts_config_names_and_mappings(problem):
    network, x, y = problem
    expected = evaluate(
        network, (x, y), THREAT, attacks=[FGSM(), PGD(steps=3)], certifiers=[IBP(), AlphaCROWN(steps=2)]
    )
    attacks = ["fgsm", {"name": "pgd", "steps": 3}]
    result = evaluate(network, (x, y), THREAT, attacks=attacks, certifiers=["ibp", {"name": "alpha-crown", "steps": 2}])
    assert result.verdicts == expected.verdicts
    assert result.attacks == expected.attacks
    assert result.certifier_options == [{"name": "alpha-crown", "steps": 2}]


def test_evaluate_accepts_a_single_name(problem):
    network, x, y = problem
    result = evaluate(network, (x, y), THREAT, attacks="fgsm", certifiers="ibp")
    assert result.attacks == [FGSM().describe()]
    assert result.certifiers == ["ibp"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["pdg"]}, "Unknown attack 'pdg'"),
        ({"attacks": [{"name": "pgd", "step": 3}]}, "'step'"),
        ({"certifiers": ["crwn"]}, "Did you mean 'crown'"),
        ({"certifiers": [IBP]}, "must be a name"),
    ],
)
def test_evaluate_rejects_an_invalid_specification(options, message, problem):
    network, x, y = problem
    with pytest.raises(InputError, match=message):
        evaluate(network, (x, y), THREAT, **options)


@pytest.mark.parametrize("form", ["pair", "tensor dataset", "generator"])
def test_evaluate_grid_accepts_names_and_each_data_form(form, problem):
    network, x, y = problem
    threat = Joint(0.01, 0.001)
    expected = evaluate_grid(network, [(x, y)], threat, [1], attacks=[JointPGD(steps=2)], certifiers=[IBP()])
    attacks = [{"name": JointPGD.name, "steps": 2}]
    assert evaluate_grid(network, DATA_FORMS[form](x, y), threat, [1], attacks=attacks, certifiers=["ibp"]) == expected
