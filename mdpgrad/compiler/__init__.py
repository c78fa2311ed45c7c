"""A compiler from a JAX function of one run to one kernel for a batch of runs. It knows nothing of MDPs.

StableHLO → `parse` → `graph` → `passes` → `schedule` → `lower` → LLVM IR → `cpu` or `gpu`. `fused_map` is the entry.
"""
