# shellcheck shell=bash
# Sourced. `private_apt FOLDER TYPE ARCHITECTURE ARGUMENT...` is apt-get on this machine's Debian
# mirrors with a state of its own in FOLDER, so it needs no root and changes nothing outside.
# TYPE is deb or deb-src.

debian_mirrors() {
  # shellcheck disable=SC2016
  apt-get indextargets --format '$(REPO_URI) $(RELEASE)' 'Origin: Debian' 'Component: main' | sort -u
}

private_apt() {
  local folder=$1 type=$2 architecture=$3
  mkdir -p "$folder"/{lists,archives}/partial
  touch "$folder/status"
  debian_mirrors | sed "s/.*/$type & main/" > "$folder/sources.list"
  [ -s "$folder/sources.list" ] || { echo "This needs Debian, after apt-get update" >&2; return 1; }
  apt-get -qq -o Dir::Etc::SourceList="$folder/sources.list" -o Dir::Etc::SourceParts=- \
    -o Dir::State="$folder" -o Dir::State::status="$folder/status" -o Dir::Cache="$folder" \
    -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
    -o APT::Sandbox::User="$(id -un)" "${@:4}"
}
