#!/bin/sh
# Installs what tests/services needs and this machine lacks: SeaweedFS, Valkey, Helm and Prometheus
# into .venv/services, and Chromium, systemd-analyze, bubblewrap and iproute2 from Debian. Arguments name the
# only programs that are wanted.
set -eu

prefix="$(cd "$(dirname "$0")/.." && pwd)/.venv/services"

wanted="$*"

has() {
    case " ${wanted:-$1} " in
    *" $1 "*) ;;
    *) return 0 ;;
    esac
    [ -x "$prefix/bin/$1" ] || command -v "$1" >/dev/null
}

give_up() {
    echo "$1 is missing: put it on PATH, or $2 and run this again." >&2
    exit 1
}

is_updated=
update_apt() {
    command -v apt-get >/dev/null || give_up "$1" "use Debian 12"
    if [ -z "$is_updated" ] && [ "$(id -u)" = 0 ]; then
        apt-get update -qq
        is_updated=yes
    fi
}

# from_debian PROGRAM PACKAGE
from_debian() {
    has "$1" && return
    [ "$(id -u)" = 0 ] || give_up "$1" "install the package $2"
    update_apt "$1"
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$2" >/dev/null
}

# from_conda PROGRAM PACKAGE
from_conda() {
    has "$1" && return
    command -v micromamba >/dev/null || give_up "$1" "install micromamba"
    action=create
    if [ -d "$prefix/conda-meta" ]; then
        action=install
    fi
    micromamba "$action" --quiet --yes --prefix "$prefix" --override-channels -c conda-forge "$2"
}

from_conda weed seaweedfs
from_conda valkey-server valkey-server
from_conda helm kubernetes-helm

# Unpacked, since installing the package would start a server. conda-forge's has no promtool.
if ! has promtool || ! has prometheus; then
    update_apt promtool
    folder="$(mktemp -d)"
    trap 'rm -rf "$folder"' EXIT
    packages=prometheus
    if apt-cache show promtool 2>/dev/null | grep -q '^Version'; then
        packages="prometheus promtool"
    fi
    for package in $packages; do
        (cd "$folder" && apt-get download -qq "$package" && dpkg --extract "$package"_*.deb files)
    done
    install -D -t "$prefix/bin" "$folder/files/usr/bin/prometheus" "$folder/files/usr/bin/promtool"
fi

from_debian chromium chromium
from_debian chromedriver chromium-driver
from_debian systemd-analyze systemd
from_debian bwrap bubblewrap
[ -x /usr/sbin/ip ] || from_debian ip iproute2
