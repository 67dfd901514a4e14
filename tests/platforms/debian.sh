#!/bin/bash
# debian.sh FOLDER: as root, runs the README's two commands on the last commit in a minimal Debian
# made in FOLDER. Then it installs the .deb that `make package` makes there in a second one, and
# trains LeNet. CCACHE names a ccache folder to lend to the first, which saves compiling.
set -euo pipefail
source tests/platforms/apt.sh
mkdir -p "$1"
folder=$(realpath "$1")
read -r mirror release < <(debian_mirrors | grep -v -e -security -e -updates -e -backports)
rm -rf --one-file-system "$folder"/{builder,user}
debootstrap --variant=minbase "$release" "$folder/builder" "$mirror" > "$folder/debootstrap.log"
# The way to the network is the host's, with any certificates that its owner has added.
cp -RL --parents /etc/{hosts,resolv.conf} /usr/local/share/ca-certificates "$folder/builder"
cp -a "$folder/builder" "$folder/user"

# inside ROOT COMMANDS. Its mounts are its own, and go with it.
inside() {
  # shellcheck disable=SC2016
  unshare --mount sh -ec 'mount -t proc proc "$0/proc"
    [ ! -d "$0/ccache" ] || mount --bind "$CCACHE" "$0/ccache"
    exec chroot "$0" env -i PATH=/usr/sbin:/usr/bin HOME=/root CCACHE_DIR=/ccache \
      JOBS="${JOBS:-$(nproc)}" DEBIAN_FRONTEND=noninteractive bash -ec "$1"' "$folder/$1" "$2"
}

[ -z "${CCACHE:-}" ] || mkdir "$folder/builder/ccache"
git archive --prefix=doppio/ HEAD | tar -x -C "$folder/builder"
inside builder "apt-get update -qq; apt-get install -qq --no-install-recommends make ${CCACHE:+ccache}
  cd /doppio; make quickstart; make test; make package"

cp "$folder"/builder/doppio/build/doppio_*.deb "$folder/user/doppio.deb"
inside user 'apt-get update -qq; apt-get install -qq /doppio.deb dataset-fashion-mnist
  caffe doctor; python3 -c "import caffe"
  cp -r /opt/doppio/share/doppio /root/work; cd /root/work; TOOLS=/usr/bin models/lenet/quickstart.sh'
