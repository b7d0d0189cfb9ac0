import pytest
import torch

needs_checkpointer = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs torch 2.6")
