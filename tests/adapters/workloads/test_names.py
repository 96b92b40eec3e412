"""The workloads' public names are documented like those of `prefeat` itself."""

import inspect

import pytest

from prefeat.adapters import workloads

MADE_BY_PREFEAT = {"DecisionBatch"}


@pytest.mark.parametrize("name", workloads.__all__)
def test_each_name_documents_its_arguments_and_has_an_example(name):
    text = inspect.getdoc(getattr(workloads, name))
    arguments = () if name in MADE_BY_PREFEAT else inspect.signature(getattr(workloads, name)).parameters
    assert "Example:" in text
    assert [argument for argument in arguments if f"{argument}:" not in text] == []
