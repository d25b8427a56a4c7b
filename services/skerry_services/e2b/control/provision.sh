# shellcheck shell=sh
# Gives an image what E2B's SDKs expect of a sandbox.
missing=
for pair in bash:bash sudo:sudo curl:curl git:git ss:iproute2 pgrep:procps; do
    command -v "${pair%:*}" >/dev/null || missing="$missing ${pair#*:}"
done
add() {
    if command -v apt-get >/dev/null; then
        apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq \
            --no-install-recommends -o Dpkg::Use-Pty=0 ca-certificates "$@" >/dev/null
    else
        apk add --no-cache "$@"
    fi
}
# shellcheck disable=SC2086
[ -z "$missing" ] || add $missing || echo "could not install:$missing"
[ -x /bin/bash ] || { echo "the image has no /bin/bash, which runs every command"; exit 1; }
if id user >/dev/null 2>&1; then
    :
elif command -v useradd >/dev/null; then
    useradd -m -s /bin/bash user || exit
else
    uid=1000
    while grep -qs ":$uid:" /etc/passwd /etc/group; do uid=$((uid + 1)); done
    echo "user:x:$uid:$uid::/home/user:/bin/bash" >>/etc/passwd && echo "user:x:$uid:" >>/etc/group &&
        mkdir -p /home/user && chown "$uid:$uid" /home/user || exit
fi
mkdir -p /etc/sudoers.d /code /usr/local || exit
find /code /usr/local -type d -exec chown ":$(id -g user)" {} + -exec chmod g+w {} +
echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user || exit
