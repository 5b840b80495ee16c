"""Earlier names, which stay importable. gpucts_reference.redirect explains the table."""

MOVED = {
    "gpucts_reference.allocator_audit": "gpucts_reference.allocator.audit",
    "gpucts_reference.allocator_books": "gpucts_reference.allocator.ledger",
    "gpucts_reference.allocator_contents": "gpucts_reference.allocator.contents",
    "gpucts_reference.allocator_rounds": "gpucts_reference.allocator.rounds",
    "gpucts_reference.igamma_allowed": "gpucts_reference.igamma.allowed",
    "gpucts_reference.igamma_prefactor": "gpucts_reference.igamma.prefactor",
    "gpucts_reference.igamma_tails": "gpucts_reference.igamma.tails",
    "gpucts_reference.ipc_audit": "gpucts_reference.ipc.audit",
    "gpucts_reference.segment_reduce_geometry": "gpucts_reference.segment_reduce.geometry",
    "gpucts_reference.segment_reduce_products": "gpucts_reference.segment_reduce.products",
    "gpucts_reference.segment_reduce_sums": "gpucts_reference.segment_reduce.sums",
    "gpucts_reference.vmm_contract": "gpucts_reference.vmm.contract",
}
