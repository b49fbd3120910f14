# Runs in a build: gives the row's user a name, a group and a home. Not every base has useradd.
# add_user.sh UID GID NAME WORKDIR     all but UID may be empty
set -eu
uid=$1 gid=$2 name=$3 workdir=$4

fail() { echo "torchkiln-error: $*" >&2; exit 1; }

# find_entry FILE FIELD VALUE: the first line that has it.
find_entry() {
  while IFS= read -r line; do
    [ "$(echo "$line" | cut -d: -f"$2")" != "$3" ] || { echo "$line"; return; }
  done <"$1"
}

field() { echo "$entry" | cut -d: -f"$1"; }

touch /etc/passwd /etc/group
if [ -n "$name" ]; then
  entry=$(find_entry /etc/passwd 1 "$name")
  [ -z "$entry" ] || [ "$(field 3)" = "$uid" ] ||
    fail "The base has a user $name already, with the id $(field 3). Write user = $(field 3), or choose another name."
else
  entry=$(find_entry /etc/passwd 3 "$uid")
  name=$(field 1)
  [ -n "$name" ] || [ -n "$(find_entry /etc/passwd 1 user)" ] || name=user
  name=${name:-user$uid}
fi
gid=${gid:-$(field 4)}
gid=${gid:-$uid}
home=$(field 6)
# A system account's home, such as /bin or /nonexistent, is not one to take over.
[ -d "$home" ] && [ "$(stat -c %u "$home")" = "$uid" ] || home=/home/$name

if [ -z "$(find_entry /etc/group 3 "$gid")" ]; then
  group=$name
  [ -z "$(find_entry /etc/group 1 "$group")" ] || group=$name$gid
  echo "$group:x:$gid:" >>/etc/group
fi
# An id goes by its first entry, and Ubuntu's images have a user 1000 of their own.
ours="$name:x:$uid:$gid::$home:$(command -v bash || echo /bin/sh)"
accounts=$(
  while IFS= read -r entry; do
    if [ -n "$ours" ] && [ "$(field 3)" = "$uid" ]; then echo "$ours" && ours=; fi
    [ "$(field 1)" = "$name" ] || printf '%s\n' "$entry"
  done </etc/passwd
  [ -z "$ours" ] || echo "$ours"
)
printf '%s\n' "$accounts" >/etc/passwd
[ ! -f /etc/shadow ] || [ -n "$(find_entry /etc/shadow 1 "$name")" ] || echo "$name:*:::::::" >>/etc/shadow

for folder in "$home" "$home/.cache" "$home/.local" "$home/.local/bin"; do
  mkdir -p "$folder"
  chown "$uid:$gid" "$folder"
done
# The Dockerfile cannot know the home, so this is what PATH has for the programs that `pip install` adds.
mkdir -p /opt/torchkiln
ln -sfn "$home/.local/bin" /opt/torchkiln/user-bin
if [ -n "$workdir" ] && [ ! -e "$workdir" ]; then
  mkdir -p "$workdir"
  chown "$uid:$gid" "$workdir"
fi
