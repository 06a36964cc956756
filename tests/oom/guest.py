"""Boots a small emulated machine that sees this one's files, read-only, and has no network."""

import lzma
import re
import shlex
import shutil
import subprocess

MODULES = ["virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay"]

INIT = """#!/busybox sh
/busybox --install -s /bin
for module in /modules/*; do insmod $module; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
mount -t ext4 /host/dev/vda /host/var/tmp
chroot /host {command}
poweroff -f
"""


def boot(kernel, command, folder, memory_mib, timeout):
    """Runs `command` as root, with a disk at /var/tmp, and returns all that the console showed."""
    disk = folder / "disk"
    with disk.open("wb") as file:
        file.truncate(4 << 30)
    mkfs = shutil.which("mkfs.ext4") or "/sbin/mkfs.ext4"
    subprocess.run([mkfs, "-q", "-E", "lazy_journal_init", disk], check=True)
    options = {
        "-accel": "tcg",
        "-cpu": "Nehalem",
        "-smp": 2,
        "-m": memory_mib,
        "-kernel": next(kernel.glob("boot/vmlinuz-*")),
        "-initrd": _make_initrd(kernel, command, folder),
        "-append": "console=ttyS0 loglevel=3 panic=-1 mitigations=off",
        "-drive": f"file={disk},format=raw,if=virtio,cache=unsafe",
        "-virtfs": "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
        "-nic": "none",
        "-display": "none",
        "-serial": f"file:{folder / 'console'}",
    }
    words = [str(word) for option in options.items() for word in option]
    try:
        subprocess.run(["qemu-system-x86_64", "-no-reboot", *words], check=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        print(f"the guest did not power off within {timeout} s")
    finally:
        disk.unlink()
    return (folder / "console").read_text(errors="replace")


def _make_initrd(kernel, command, folder):
    root = folder / "root"
    for name in ("bin", "host", "modules"):
        (root / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), root)
    (root / "init").write_text(INIT.format(command=shlex.join(map(str, command))))
    (root / "init").chmod(0o755)
    for order, (name, code) in enumerate(_modules_in_order(kernel).items()):
        (root / f"modules/{order:02}-{name}.ko").write_bytes(code)
    archive = "busybox find . | busybox cpio -o -H newc > ../initrd"
    subprocess.run(archive, shell=True, cwd=root, check=True, capture_output=True)
    return folder / "initrd"


def _modules_in_order(kernel):
    files = {path.name.split(".")[0].replace("-", "_"): path for path in kernel.rglob("*.ko*")}
    modules = {}

    def add(name):
        # One that has no file is built in.
        if name in modules or name not in files:
            return
        code = files[name].read_bytes()
        if files[name].suffix == ".xz":
            code = lzma.decompress(code)
        for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
            add(needed.replace("-", "_"))
        modules[name] = code

    for name in MODULES:
        add(name)
    return modules
