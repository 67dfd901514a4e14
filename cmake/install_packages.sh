#!/bin/sh
# Installs those of the named Debian or Ubuntu packages that are missing, and says so.
# On other systems it does nothing, and CMake names what it cannot find.
set -eu
command -v dpkg-query >/dev/null && command -v apt-get >/dev/null || exit 0

missing=
for package in "$@"; do
  dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null | grep -qx installed ||
    missing="$missing $package"
done
[ -n "$missing" ] || exit 0

echo "Installing missing packages (INSTALL_PACKAGES=0 skips this):$missing"
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq || true  # One unreachable repository need not stop the others.
# shellcheck disable=SC2086
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $missing || {
  echo "Could not install them. As root, run: apt-get install$missing" >&2
  exit 1
}
