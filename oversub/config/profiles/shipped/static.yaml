version: 1
description: Nothing moves once it is placed; for programs that hide pointers.

placement: static
