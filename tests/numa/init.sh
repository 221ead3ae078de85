#!/busybox sh
# The first process of the machine that scripts/test-numa.sh starts.
/busybox mkdir /bin && /busybox --install -s /bin
export PATH=/bin

# Each after those that it needs. A kernel may have some of them built in.
for module in virtio_ring virtio virtio_pci_modern_dev virtio_pci_legacy_dev virtio_pci \
    netfs fscache 9pnet 9pnet_virtio 9p; do
    for file in /modules/$module.ko*; do [ -e "$file" ] && insmod "$file"; done
done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t devtmpfs devtmpfs /host/dev
# It must look large, since the disk tier leaves gigabytes to the histories.
mkdir /host/dev/shm && mount -t tmpfs -o size=32G tmpfs /host/dev/shm
ip link set lo up

uname -sr
env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/dev/shm TMPDIR=/dev/shm NUMA_TEST_MACHINE=1 \
    PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=pytest_timeout \
    /busybox chroot /host bash -c "$(cat /command)"
echo "exit status $?"
poweroff -f
