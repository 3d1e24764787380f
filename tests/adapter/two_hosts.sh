# Runs "$2 $3 ..." under the mpiexec in $1: a server on this host, and a worker on another.
# Start it in new user, network, UTS and mount namespaces. The other host gets its own, joined to
# ours by a cable; it cannot see the folder disk/ or our shared memory.
set -e
mpiexec=$1
shift
mkdir disk
unshare --net --uts --mount --ipc sh -c '
    hostname second; mount -t sysfs none /sys; mount -t tmpfs none disk; mount -t tmpfs none /dev/shm
    touch up; exec sleep 600' &
second=$!
trap 'kill $second' EXIT
until [ -e up ]; do sleep 0.1; done

there="nsenter --target $second --net --uts --mount --ipc --wd"
hostname first
mount -t sysfs none /sys
export UCX_TLS=tcp,self  # UCX takes two hosts with one kernel for one, and would share memory
ip link add cable type veth peer name cable netns $second
ip link set lo up
ip link set cable up
ip address add 10.0.0.1/24 dev cable
$there sh -c 'ip link set lo up; ip link set cable up; ip address add 10.0.0.2/24 dev cable'

# In place of ssh: drop its options and the host's name, and run the rest over there.
cat > remote <<END
#!/bin/sh
while [ "\${1#-}" != "\$1" ]; do shift; done
shift
exec $there sh -c "\$*"
END
chmod +x remote
printf '10.0.0.1:1\n10.0.0.2:1\n' > hosts
"$mpiexec" -launcher ssh -launcher-exec "$PWD/remote" -iface cable -f hosts -n 2 "$@"
awk '$1 == "cable:" { print $2 }' /proc/net/dev > received
