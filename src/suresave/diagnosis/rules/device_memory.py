"""No memory left on the accelerator."""

from suresave.diagnosis.parsed_log import Event, Log
from suresave.diagnosis.rules import Clue, Confidence, for_frameworks, sentences

_OUT_OF_MEMORY = (
    r"\b(?:CUDA|HIP|XPU|NPU|MPS backend)(?: (?:driver )?error:| failure \d{0,3})? '?out of memory"
    r"|cuda runtime error \(2\)|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation"
    r"|Allocation on device|CUDA\]: out of memory|Failed to CUDA calloc"
    r"|torch\.(?:cuda\.)?OutOfMemoryError:|Ran out of memory in memory space hbm"
    r"|hipErrorOutOfMemory|not enough GPU video memory|Tried to allocate [\d.]+ [KMG]iB \(GPU"
    r"|No executable batch size found|GPU \d+ has a total capaci?ty of"
)


def detect(event: Event, log: Log) -> Clue | None:
    if event.says(r"CU(?:BLAS|DNN|SOLVER)_STATUS_ALLOC_FAILED"):
        return Clue("likely", "A CUDA library could not allocate its workspace.")
    if not event.says(_OUT_OF_MEMORY):
        return None
    is_a_tip = event.says(r"\bif\b|avoid|reduc") and not event.says("Tried to allocate|If reserved")
    if not event.kind and (is_a_tip or event.says(r"skip|retry|recover")):
        return None  # a tip, or a failure that the trainer handled
    confidence: Confidence = "certain" if event.kind else "likely"
    if event.saving:
        return Clue(
            confidence,
            "The save gathered or copied tensors on the GPU.",
            advice="Gather the state on the CPU (in FSDP, `offload_to_cpu=True` with "
            "`rank0_only=True`), or save each rank's shard with torch.distributed.checkpoint.",
        )
    if event.loading:
        return Clue(
            confidence,
            "Loading put the checkpoint on the GPU, beside what was there already.",
            advice='Load with `map_location="cpu"`, and delete the loaded dict once it is applied.',
        )
    return Clue(confidence, "An allocation on the GPU failed, outside any save or load.")


def advise(log: Log) -> str:
    return sentences(
        "Lower the batch size or the longest sequence, or turn on activation checkpointing, and "
        "see in `nvidia-smi` whether another process holds memory.",
        for_frameworks(
            log, deepspeed="A smaller `reduce_bucket_size` and `allgather_bucket_size` free some."
        ),
        "If much is reserved but not allocated, set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True. If it happens only after a resume, "
        "load the checkpoint on the CPU and delete it once it is applied.",
    )
