version: 1
description: Leaves room for a display and a browser.

# A browser grows by gigabytes, and a compositor takes GPU memory whenever a window opens.
host_headroom: 25%
device_headroom: 1536M
