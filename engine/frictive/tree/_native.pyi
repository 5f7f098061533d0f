import numpy as np

BUILT_FOR_AVX512: bool

class Tree:
    tokens: np.ndarray
    depths: np.ndarray
    nodes: np.ndarray
    cu_seqlens_q: np.ndarray
    paths: np.ndarray
    cu_seqlens_k: np.ndarray

def build_tree(tokens: np.ndarray, offsets: np.ndarray) -> Tree: ...
def pack(
    tokens: np.ndarray, offsets: np.ndarray, groups: list[int], ranks: int, budget: int, shared: bool
) -> list[list[int]]: ...
def attend(heads: list[np.ndarray], tree: list[np.ndarray], window: int, scale: float, threads: int) -> None: ...
