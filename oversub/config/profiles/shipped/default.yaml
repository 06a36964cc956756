version: 1
description: Every setting at its default.
