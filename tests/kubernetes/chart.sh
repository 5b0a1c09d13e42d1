# shellcheck shell=bash
# What an operator does with the chart, and what the application has reported.

# Each machine gets a chip of its own, which it has at `signer`. This machine's is for the third endorser.
make_signers() {
    local machine
    for machine in a b control; do "$1" signers/$machine >>signers/measurements; done
    cat signers/*/ark.pem | tee signers/{a,b,control}/roots >/dev/null
    cp -r signers/control signer
}

# volume_values NAME METRICS_PORT DISK SIZE LEDGER: prints what `rbc init` has made of that volume, as JSON.
volume_values() {
    local name=$1 port=$(($2 - 2000))
    jq -n --arg id "$(sed -n 's/^id = "\(.*\)"/\1/p' "$name.toml")" --arg disk "$3" --arg size "$4" --arg ledger "$5" \
        --arg authority "$(sed -n 's/^authority = "\(.*\)"/\1/p' "$name.toml")" --argjson metricsPort "$2" \
        --arg a "${ADDRESS[a]}:$port" --arg b "${ADDRESS[b]}:$port" \
        '{$id, $authority, $ledger, $size, $metricsPort, nodes: {a: {address: $a, $disk}, b: {address: $b, $disk}},
          settings: {timeout: 10}}'
}

# create_volume PROGRAM NAME METRICS_PORT DISK MEBIBYTES LEDGER [OPTION]...: prints its values. Its key goes into a Secret.
create_volume() {
    local name=$2 port=$(($3 - 2000))
    "$1" init "$name" --dir . --size "$5M" --ledger "$6" --node "a=${ADDRESS[a]}:$port" --node "b=${ADDRESS[b]}:$port" "${@:7}" >&2
    kubectl create secret generic "$name-key" --namespace=kube-system --from-file="$name.key" >&2
    volume_values "$name" "$3" "$4" "$5Mi" "$6" | jq --arg keySecret "$name-key" '. + {$keySecret}'
}

# deploy RELEASE JQ_EDIT [JQ_OPTION]...: edits that release's values, and installs or upgrades it.
deploy() {
    local values
    [[ -f $1.json ]] || echo '{}' >"$1.json"
    values=$(jq "${@:3}" "$2" "$1.json")
    echo "$values" >"$1.json"
    helm upgrade --install "$1" "$CHART" --namespace=kube-system --values="$1.json" >>logs/helm
}

# of RELEASE [COMPONENT]: kubectl's options for its pods.
of() { echo "--namespace=kube-system --selector=app.kubernetes.io/instance=$1${2:+,app.kubernetes.io/component=$2}"; }
# shellcheck disable=SC2046
pods_of() { get pods $(of "$@"); }
# shellcheck disable=SC2046
have_pods() { are_ready "$1" pods $(of "${@:2}"); }
# pod_on NODE RELEASE COMPONENT
pod_on() { pods_of "${@:2}" | jq -er --arg node "$1" '.items[] | select(.spec.nodeName == $node) | .metadata.name'; }
# in_pod NODE RELEASE VOLUME RBC_ARGUMENT...
in_pod() { kubectl exec --namespace=kube-system "$(pod_on "$1" "$2" "$3")" -- rbc "${@:4}"; }
guard_log() { kubectl logs --namespace=kube-system "$(pod_on "$1" "$2" node.guard)"; }
delete_pod() { kubectl delete pod --namespace=kube-system "$(pod_on "$@")" --wait=false >/dev/null; }

# metric NODE PORT SERIES: from the node itself, which takes the emulator less than a command.
metric() { curl -fsS --max-time 10 "http://${ADDRESS[$1]}:$2/metrics" | awk -v series="$3" '$1 ~ "^" series { print $2 }'; }
is_primary() { [[ $(metric "$1" "$2" 'rbc_device_up') == 1 ]]; }
is_protected() { curl -fsS --max-time 10 "http://${ADDRESS[$1]}:$2/healthz"; }
other() { [[ $1 == a ]] && echo b || echo a; }

# start_writer NAME CLASS Filesystem|Block: a StatefulSet with a claim.
start_writer() {
    local use='volumeMounts: [{name: data, mountPath: /data}]' target=/data/records
    [[ $3 == Filesystem ]] || use='volumeDevices: [{name: data, devicePath: /dev/data}]' target=/dev/data
    kubectl apply --filename=- >/dev/null <<END
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: $1}
spec:
  selector: {matchLabels: {app: $1}}
  template:
    metadata: {labels: {app: $1}}
    spec:
      hostNetwork: true
      automountServiceAccountToken: false
      containers: [{name: main, image: "rbc.test/writer:1", args: [$target, $1, $CONTROL], $use}]
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {storageClassName: $2, volumeMode: $3, accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}
END
}

node_of() { get pod "$1-0" | jq -er .spec.nodeName; }

# Prints how often that writer has started, how many records it has synced since, how many it has in all, and how many it has lost.
tally() {
    awk -F/ -v name="$1" '$1 !~ /url:$/ || $2 != name { next }
        $3 == "found" { starts++; since = 0; if ($4 < last) lost += last - $4 }
        $3 == "synced" { since++ }
        { last = $4 } END { print starts + 0, since + 0, last + 0, lost + 0 }' logs/records
}

declare -A STARTS
has_restarted() {
    local starts since
    read -r starts since _ < <(tally "$1")
    ((starts > ${STARTS[$1]-0} && since >= 2))
}

# come_back NAME...: each writer has started again since the last call, has lost nothing, and writes.
come_back() {
    local name records lost
    for name; do
        await "$name writes in a new pod" has_restarted "$name"
        read -r "STARTS[$name]" _ records lost < <(tally "$name")
        expect "$name has $records records, and has lost $lost" test "$lost" = 0
    done
}

has_more() { (($(tally "$1" | cut -d' ' -f3) > $2 + 1)); }

# go_on NAME...: each writer still writes, in the pod that it had.
go_on() {
    local name starts records
    for name; do
        read -r _ _ records _ < <(tally "$name")
        await "$name writes" has_more "$name" "$records"
        read -r starts _ < <(tally "$name")
        expect "$name has not been restarted" test "$starts" = "${STARTS[$name]}"
    done
}
