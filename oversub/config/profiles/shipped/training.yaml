version: 1
description: Leaves room for data loaders, checkpoints and communication buffers.

# Loader processes and the writing of checkpoints take RAM in bursts.
host_headroom: 15%
# NCCL's buffers and the kernels of the backward pass come after the model is on the GPU.
device_headroom: 1G
