# shellcheck shell=bash
# Two applications keep every synced record through all that happens to a cluster.
#
# `pg` is a file system on ublk, whose nodes are attested. `raw` is a raw device on loop, with its key in a Secret.
# Their ledger is Nimble, with an endorser on each node and a third outside the cluster. Its store has a name
# that the nodes' DNS knows, while the cluster's does not answer.

PG=9741 RAW=9742

policy() {
    jq -Rn --arg signer "$PWD/signer" '{measurements: [inputs], min_tcb: "any", certs: $signer,
        test_signer: $signer, test_root: ($signer + "/roots")}' signers/measurements
}

start_endorser() { launch endorser "$RBC" endorser --listen "$CONTROL:7500" --policy endorser.policy --run-dir run; }

install_release() {
    local policy ledger pg raw
    policy=$(policy)
    { echo '[attestation]' && jq -r 'to_entries[] | "\(.key) = \(.value | tojson)"' <<<"$policy"; } >endorser.policy
    deploy rbc ".csi.registrarImage = \"rbc.test/registrar:1\" | .endorsers = {nodes: [\"a\", \"b\"], attestation: $policy}"
    start_endorser
    await "the endorsers and the guards run" have_pods 4 rbc
    await "the ledger is founded" "$RBC" ledger init --store etcd://ledger.test:2379 --key ledger.key --policy endorser.policy \
        --endorser "${ADDRESS[a]}:7500" --endorser "${ADDRESS[b]}:7500" --endorser "$CONTROL:7500"
    ledger=$(grep -o '^nimble://.*' logs/last)

    pg=$(create_volume "$RBC" pg $PG /dev/vdb 64 "$ledger" --trust-host-with ledger,key)
    kubectl delete secret pg-key --namespace=kube-system
    cat endorser.policy >>pg.toml
    raw=$(create_volume "$RBC" raw $RAW /dev/vdc 64 "$ledger" --trust-host-with ledger,key)
    deploy rbc ".volumes.pg = ($pg | del(.keySecret)) + {attestation: $policy} |
        .volumes.raw = $raw + {via: \"loop\", volumeMode: \"Block\"}"
    await "a node of pg gets the key" "$RBC" provision a --config pg.toml
    await "all pods run" have_pods 10 rbc
    expect "pg is on ublk" holds '.device | startswith("/dev/ublk")' in_pod a rbc pg status --json
}

are_protected() { is_protected a $PG && is_protected a $RAW && have_pods 10 rbc; }

first_use() {
    kubectl cordon a
    start_writer pg rbc-pg Filesystem
    start_writer raw rbc-raw Block
    come_back pg raw
    kubectl uncordon a
    expect "pg's primary has followed its pod" is_primary b $PG
    expect "so has raw's" is_primary b $RAW
    expect "a pod's raw device is not taken away" refuses "a pod has the volume" in_pod a rbc raw switchover --to a
    await "the kubelet has statistics" holds '[.pods[].volume[]? | select(.pvcRef.name == "data-pg-0")] | .[0].usedBytes > 0' \
        kubectl get --raw=/api/v1/nodes/b/proxy/stats/summary
}

replace_driver() {
    kubectl rollout restart --namespace=kube-system daemonset/rbc-csi.driver
    kubectl rollout status --namespace=kube-system daemonset/rbc-csi.driver --timeout=400s
    go_on pg raw
}

has_size() { [[ $(kubectl exec raw-0 -- blockdev --getsize64 /dev/data) == "$1" ]]; }

expand() {
    deploy rbc '.volumes[].size = "96Mi"'
    await "the claim has grown" holds '.status.capacity.storage == "96Mi"' get pvc data-raw-0
    expect "and so has the pod's device" has_size $((96 << 20))
    await "pg has grown, but not its ublk device" holds '.restart_for | index("size")' in_pod b rbc pg status --json
    go_on pg raw
}

has_snapshot() { [[ -n $(metric "$(node_of raw)" $RAW rbc_snapshot_age_seconds) ]]; }
have_succeeded() { holds '[.items[] | select(.status.phase == "Succeeded") | .spec.nodeName] | unique == ["a", "b"]' pods_of rbc raw.snapshots; }

take_snapshots() {
    mkdir store
    launch store env AWS_ACCESS_KEY_ID=name AWS_SECRET_ACCESS_KEY=secret weed -logtostderr server -s3 -dir=store -ip="$CONTROL" \
        -master.telemetry=false -master.volumeSizeLimitMB=64 -master.raftHashicorp -volume.max=16
    await "there is a bucket" curl -fsS --aws-sigv4 aws:amz:us-east-1:s3 --user name:secret -X PUT \
        "http://$CONTROL:8333/backups"
    kubectl create secret generic store --namespace=kube-system --from-literal=AWS_ACCESS_KEY_ID=name \
        --from-literal=AWS_SECRET_ACCESS_KEY=secret --from-literal="AWS_ENDPOINT_URL=http://$CONTROL:8333"
    deploy rbc '.volumes.raw.snapshots = {repo: "s3://backups/raw", schedule: "* * * * *", envSecret: "store", keepDaily: 2}'
    await "the jobs succeed on the primary and on the backup" have_succeeded
    expect "there is a snapshot" has_snapshot
    deploy rbc 'del(.volumes.raw.snapshots)'
    await "the jobs are gone" have_pods 10 rbc
    end store
}

lose_pods() {
    local name
    for name in pg raw; do delete_pod "$(node_of $name)" rbc $name; done
    come_back pg raw
    await "pg's claim has grown with its new device" holds '.status.capacity.storage == "96Mi"' get pvc data-pg-0
    expect "and so has its file system" holds '. > 80000' kubectl exec pg-0 -- sh -c "df -k /data | awk 'END { print \$2 }'"
    await "both volumes are protected" are_protected
    for name in pg raw; do
        on "$(node_of $name)" "kill -KILL \$(awk -v inode=\$(stat -c %i /run/rbc/$name@*/lock) \
            '\$4 == \"WRITE\" && \$6 ~ \":\" inode \"\$\" { print \$5 }' /proc/locks)"
    done
    come_back pg raw
    await "both volumes are protected after a crash" are_protected
}

is_draining() { [[ -d /proc/$(<pids/drain) ]]; }

drain() {
    local node other name moved=()
    node=$(node_of pg) other=$(other "$node")
    for name in pg raw; do [[ $(node_of $name) != "$node" ]] || moved+=("$name"); done
    end endorser
    launch drain kubectl drain "$node" --ignore-daemonsets
    await "the guard misses an endorser" says "$CONTROL:7500 is missing" guard_log "$node" rbc
    outlast 20 "the drain waits for it" is_draining
    expect "a second drain is refused" refuses "disruption budget" \
        kubectl drain "$other" --ignore-daemonsets --pod-selector=app.kubernetes.io/name=rbc --timeout=10s
    kubectl uncordon "$other"
    start_endorser
    await "the drain ends" not is_draining
    expect "it has succeeded" grep -x "node/$node drained" logs/drain
    expect "the machine can reboot" in_pod "$node" rbc raw status --can-reboot
    expect "pg's primary has moved" is_primary "$other" $PG
    expect "so has raw's" is_primary "$other" $RAW
    come_back "${moved[@]}"
    kubectl uncordon "$node"
    await "both volumes are protected" are_protected
}

are_updated() {
    local pods
    pods=$(pods_of rbc | jq '[.items[] | select(.spec.containers[0].name | IN("rbc", "endorser"))]')
    jq -e '[.[] | select(.metadata.deletionTimestamp) | .spec.nodeName] | unique | length < 2' <<<"$pods" ||
        touch overlap
    jq -e 'length == 6 and all(.spec.priorityClassName == "system-cluster-critical")' <<<"$pods" && are_protected
}

# raw's primary is not in use then, and starts on the machine that is updated first.
update() {
    kubectl scale statefulset raw --replicas=0
    await "raw's primary is idle, and on a" in_pod a rbc raw switchover --to a
    end endorser
    deploy rbc '.updateStrategy = "RollingUpdate" | .priorityClassName = "system-cluster-critical"'
    await "the new guards run" kubectl rollout status --namespace=kube-system deployment/rbc-node.guard
    await "a's guard misses an endorser" says "$CONTROL:7500 is missing" guard_log a rbc
    outlast 20 "the update waits for it" holds '[.items[] | select(.spec.containers[0].name | IN("rbc", "endorser")) |
        select(.metadata.deletionTimestamp == null and .spec.priorityClassName == "system-node-critical")] | length == 6' pods_of rbc
    start_endorser
    await "a's idle primary moves first" is_primary b $RAW
    await "every node and endorser is replaced" are_updated
    expect "never on both machines at once" test ! -e overlap
    expect "the ledger is whole" "$RBC" ledger status --config raw.toml
    kubectl scale statefulset raw --replicas=1
    come_back pg raw
}

lose_node() {
    local node name moved=()
    node=$(node_of pg)
    for name in pg raw; do [[ $(node_of $name) != "$node" ]] || moved+=("$name"); done
    end "node-$node"
    kubectl delete node "$node"
    come_back "${moved[@]}"
    go_on pg raw
    for name in pg raw; do
        expect "$name has needed no consent" holds '.rollbacks_accepted == 0' in_pod "$(other "$node")" rbc $name status --json
    done
}

test_life() {
    local step
    for step in install_release first_use replace_driver expand take_snapshots lose_pods drain update lose_node; do
        say "== $step"
        $step
    done
}
