import pytest
import torch
import torch._dynamo


@pytest.fixture
def fresh_compiler():
    """Tests share code objects, and would use up each other's recompile limit."""
    torch._dynamo.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
