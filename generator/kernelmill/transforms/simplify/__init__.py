"""Target-independent rewrites of a model's graph. They preserve its input and output values."""

from kernelmill.ir.graph import Graph
from kernelmill.transforms.simplify import canonicalize, fold_into_weights, match_patterns
from kernelmill.transforms.simplify.rewriter import Rewrite, apply_rewrite, prune_graph

REWRITES: tuple[Rewrite, ...] = (
    canonicalize.eliminate_identity,
    canonicalize.eliminate_expand,
    match_patterns.match_group_norm,
    match_patterns.match_silu,
    match_patterns.match_gelu,
    match_patterns.match_affine_grid,
    match_patterns.match_affine_sample,
    match_patterns.match_attention,
    canonicalize.move_gather_before_transpose,
    canonicalize.merge_transposes_and_reshapes,
    canonicalize.eliminate_identity,
    match_patterns.match_upsampling,
    fold_into_weights.fold_scale_and_shift,
    fold_into_weights.fold_padding,
    fold_into_weights.fold_upsampling,
)


def simplify(graph: Graph) -> Graph:
    graph = prune_graph(graph)
    for rule in REWRITES:
        graph = apply_rewrite(graph, rule)
    return graph
