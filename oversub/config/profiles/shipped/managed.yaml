version: 1
description: Managed memory only; for programs that hide pointers or touch GPU arrays from the CPU.

memory: managed
# Paged memory allows neither, so going on in it would take the guarantee away.
overflow: refuse
