#!/bin/sh
# download.sh URL FOLDER: fetches a file unless it is there. It gets its name only when whole.
set -eu
file=$2/$(basename "$1")
[ ! -f "$file" ] || exit 0
echo "Downloading $1"
curl --fail --location --create-dirs --output "$file.partial" "$1"
mv "$file.partial" "$file"
