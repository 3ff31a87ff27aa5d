import pytest
import torch


@pytest.fixture
def afresh():
    """Dynamo forgets what earlier tests have compiled."""
    torch.compiler.reset()
