#!/bin/sh
# Installs the Debian or Ubuntu packages that the tests need: open3d's libraries and a browser.
set -eu

command -v apt-get >/dev/null || exit 0

installed() { dpkg-query --show --showformat '${Status}' "$1" 2>/dev/null | grep -q 'ok installed'; }

missing=
for package in libusb-1.0-0 libegl1 libgl1 libglib2.0-0 libx11-6 libudev1 libidn2-0 libgomp1; do
    # Newer releases add t64 to some of these names.
    installed "$package" || installed "${package}t64" || missing="$missing $package"
done
command -v chromium >/dev/null || missing="$missing chromium fonts-liberation"
[ -n "$missing" ] || exit 0

echo "Installing system packages:$missing"
sudo=
[ "$(id -u)" = 0 ] || sudo=sudo
$sudo apt-get update -qq
$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
