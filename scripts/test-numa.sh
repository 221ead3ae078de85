#!/usr/bin/env bash
# Runs tests/numa on Debian's kernel, in a machine with several NUMA nodes that QEMU emulates.
# The machine has no network, and sees this one's files read-only. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build/numa

for program in qemu-system-x86_64 busybox cpio; do
    command -v $program >/dev/null && continue
    echo "$program is missing: apt-get install qemu-system-x86 busybox-static cpio" >&2
    exit 1
done

# The kernel is unpacked and not installed, so this machine's boot stays as it is.
kernel=$build/kernel
if [ ! -d "$kernel" ]; then
    rm -rf "$kernel.new" && mkdir -p "$kernel.new"
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
    (cd "$kernel.new" && apt-get download -qq "$package" && dpkg-deb --extract ./*.deb package)
    cp "$kernel.new"/package/boot/vmlinuz-* "$kernel.new/vmlinuz"
    mkdir "$kernel.new/modules"
    find "$kernel.new/package" \( -path '*/drivers/virtio/*' -o -name '9p*' -o -name 'netfs.*' \
        -o -name 'fscache.*' \) -type f -exec cp -t "$kernel.new/modules" {} +
    rm -r "$kernel.new/package" "$kernel.new"/*.deb
    mv "$kernel.new" "$kernel"
fi

initramfs=$build/initramfs
rm -rf "$initramfs" && mkdir -p "$initramfs/host"
cp -r "$(command -v busybox)" "$kernel/modules" "$initramfs"
install -m 755 tests/numa/init.sh "$initramfs/init"
printf 'cd %q && .venv/bin/python -m pytest tests/numa -p no:cacheprovider --timeout 900 %s\n' \
    "$PWD" "${*@Q}" > "$initramfs/command"
(cd "$initramfs" && find . | cpio --quiet --create --format newc) > "$build/initramfs.cpio"
# To fill a node with page cache.
truncate --size 512M "$build/zeros"
# The emulated processor would take minutes to compile them.
.venv/bin/python -m compileall -q kvtier bench tests

# Nodes 0 and 1 differ in size. Node 2 has a CPU and no memory, and is near node 1. A PCI device
# on node 1 has the address 0000:81:01.0.
nice timeout 3600 qemu-system-x86_64 -accel tcg -cpu Westmere -nodefaults -nographic -no-reboot \
    -nic none -serial stdio -m 1536M -smp 5,sockets=5 \
    -object memory-backend-ram,id=m0,size=1024M -numa node,nodeid=0,cpus=0-1,memdev=m0 \
    -object memory-backend-ram,id=m1,size=512M -numa node,nodeid=1,cpus=2-3,memdev=m1 \
    -numa node,nodeid=2,cpus=4 \
    -numa dist,src=0,dst=1,val=21 -numa dist,src=0,dst=2,val=21 -numa dist,src=1,dst=2,val=12 \
    -device pxb,id=socket1,bus=pci.0,bus_nr=128,numa_node=1 -device pci-testdev,bus=socket1,addr=1 \
    -fsdev local,id=root,path=/,security_model=none,readonly=on,multidevs=remap \
    -device virtio-9p-pci,bus=pci.0,fsdev=root,mount_tag=host \
    -kernel "$kernel/vmlinuz" -initrd "$build/initramfs.cpio" \
    -append 'console=ttyS0 quiet panic=-1 mitigations=off no_timer_check nosoftlockup' \
    < /dev/null | tee "$build/log"
grep -q '^exit status 0' "$build/log"
