# shellcheck shell=bash
# dm-crypt at its fastest, for the scripts that run in the VM.

head -c 32 /dev/urandom >/run/passphrase

# luks NAME DISK [LUKSFORMAT_OPTION]...: makes /dev/mapper/NAME.
luks() {
    cryptsetup luksFormat -q --key-file /run/passphrase --pbkdf pbkdf2 --pbkdf-force-iterations 1000 \
        --sector-size 4096 "${@:2}" >/dev/null
    cryptsetup open --key-file /run/passphrase --perf-no_read_workqueue --perf-no_write_workqueue "$2" "$1"
}

# The same with dm-integrity beneath it.
luks_with_integrity() { luks "$@" --cipher aes-gcm-random --integrity aead --key-size 256 --integrity-no-wipe; }
