# shellcheck shell=bash
# A control plane in this network namespace, and two VMs with a kubelet each. The current folder is the cluster's.

# Pods look for the API server at its service's address, and there is no kube-proxy to lead them elsewhere.
CONTROL=10.96.0.1
declare -A ADDRESS=([a]=10.96.0.11 [b]=10.96.0.12)
export KUBECONFIG=$PWD/kubeconfig KUBECACHEDIR=$PWD/cache NO_PROXY='*' no_proxy='*'
export HELM_CACHE_HOME=$PWD/cache HELM_CONFIG_HOME=$PWD/cache HELM_DATA_HOME=$PWD/cache

say() { echo "[$SECONDS s] $*"; }
fail() { say "FAILED: $*" && exit 1; }

# await WHAT COMMAND...
await() {
    local end=$((SECONDS + 400))
    until "${@:2}" &>logs/last; do
        ((SECONDS < end)) || fail "$1: $(<logs/last)"
        sleep 2
    done
    say "$1"
}

# expect WHAT COMMAND...
expect() {
    "${@:2}" &>logs/last || fail "$1: $(<logs/last)"
    say "$1"
}

# outlast SECONDS WHAT COMMAND...: for what must not happen, and gives no sign of that.
outlast() {
    local end=$((SECONDS + $1))
    while ((SECONDS < end)); do
        "${@:3}" &>logs/last || fail "$2: $(<logs/last)"
        sleep 2
    done
    say "$2"
}

not() { ! "$@"; }
# says TEXT COMMAND..., and the same for one that must fail.
says() {
    local said status=0
    said=$("${@:2}" 2>&1) || status=$?
    echo "$said" && ((status == 0)) && grep -F "$1" <<<"$said"
}
refuses() { local said && ! said=$("${@:2}" 2>&1) && echo "$said" && grep -F "$1" <<<"$said"; }

# holds JQ_TEST COMMAND... With no input, jq 1.6 would succeed.
holds() { local json && json=$("${@:2}") && [[ -n $json ]] && jq -e "$1" <<<"$json"; }
get() { kubectl get --output=json "$@"; }

# on NODE COMMAND: its output, but not its status.
on() {
    local socket
    exec {socket}<>"/dev/tcp/${ADDRESS[$1]}/2222"
    echo "{ $2; } 2>&1; exit" >&$socket
    cat <&$socket
    exec {socket}>&-
}

# launch NAME COMMAND...: in a process group of its own, which `end NAME` kills.
launch() {
    setsid "${@:2}" &>"logs/$1" </dev/null &
    echo $! >"pids/$1"
    disown
}

end() {
    kill -KILL -- "-$(<"pids/$1")" 2>/dev/null || true
    rm "pids/$1"
}

start_control_plane() {
    local client=(--kubeconfig=kubeconfig --leader-elect=false --secure-port=0)
    ip link set lo up
    ip link add switch up type bridge
    ip address add $CONTROL/24 dev switch
    # The nodes see this file too.
    echo "nameserver $CONTROL" >resolv.conf
    mount --bind resolv.conf /etc/resolv.conf
    launch names dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --local=/test/ --host-record=ledger.test,$CONTROL
    # RSA, because the API server cannot read an EC key in PKCS#8 as a public key.
    openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=authority -keyout ca.key -out ca.crt 2>/dev/null
    openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=CA:FALSE -addext "subjectAltName=IP:$CONTROL" -keyout tls.key -out tls.crt 2>/dev/null
    echo test,test,1,system:masters >tokens
    install -m 600 /dev/stdin kubeconfig <<END
{"apiVersion": "v1", "kind": "Config", "current-context": "test",
 "clusters": [{"name": "test", "cluster": {"server": "https://$CONTROL", "certificate-authority": "ca.crt"}}],
 "users": [{"name": "test", "user": {"token": "test"}}],
 "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}]}
END
    launch etcd etcd --data-dir=etcd --listen-client-urls=http://$CONTROL:2379 --advertise-client-urls=http://$CONTROL:2379
    launch apiserver kube-apiserver --etcd-servers=http://$CONTROL:2379 --advertise-address=$CONTROL --secure-port=443 \
        --tls-cert-file=tls.crt --tls-private-key-file=tls.key --token-auth-file=tokens --authorization-mode=RBAC \
        --service-account-key-file=tls.key --service-account-signing-key-file=tls.key --allow-privileged \
        --service-account-issuer=https://test --service-cluster-ip-range=10.96.0.0/24 \
        --kubelet-preferred-address-types=InternalIP
    await "the API server is ready" kubectl get --raw=/readyz
    launch scheduler kube-scheduler "${client[@]}"
    launch controllers kube-controller-manager "${client[@]}" --root-ca-file=ca.crt --node-monitor-grace-period=2m
}

# start_node NAME RUN_IN_VM NODE_SCRIPT: with three disks for volumes, from /dev/vdb on.
start_node() {
    local disk disks=()
    for disk in a b c d; do
        truncate -s "$([[ $disk == a ]] && echo 4G || echo 700M)" "disks/$1-$disk"
        disks+=(--disk "disks/$1-$disk")
    done
    ip tuntap add "to-$1" mode tap
    ip link set "to-$1" master switch up
    launch "node-$1" env TMPDIR="$PWD/disks" "$2" --mem 4096 --tap "to-$1" "${disks[@]}" -- "$3" "$1" "${ADDRESS[$1]}"
}

# are_ready COUNT KUBECTL_GET_ARGUMENT...
are_ready() {
    holds ".items | length == $1 and all(.metadata.deletionTimestamp == null and
        any(.status.conditions[]?; .type == \"Ready\" and .status == \"True\"))" get "${@:2}"
}
