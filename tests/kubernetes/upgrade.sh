# shellcheck shell=bash
# A release from the chart of 0.1.0 is upgraded, and its volume is then unpinned, as docs/kubernetes.md says.

is_replaced() { holds '.items | length == 2 and all(.spec.containers[0].image != "rbc:0.1.0")' pods_of old db && have_pods 2 old db; }

test_upgrade() {
    local values claim
    values=$(create_volume "$RELEASED" db 9750 /dev/vdd 64 "etcd://$CONTROL:2379")
    CHART=$RELEASED_SOURCE/deploy/helm/rbc deploy old ".volumes.db = $values + {primary: \"a\", via: \"loop\"}"
    await "0.1.0 runs" have_pods 2 old db
    await "it has a device" is_primary a 9750
    on a 'mkfs.ext4 -q /dev/rbc/db'
    start_writer db old-db Filesystem
    come_back db
    claim=$(get pvc data-db-0 | jq -r .metadata.uid)

    # That chart's default was RollingUpdate.
    helm upgrade old "$CHART" --namespace=kube-system --reuse-values >>logs/helm
    await "the update leaves a primary of 0.1.0 alone" says "runs rbc 0.1.0" guard_log a old
    go_on db

    kubectl scale statefulset db --replicas=0
    kubectl wait --for=delete pod/db-0 --timeout=400s
    delete_pod a old db
    await "the guard replaces the other pod" is_replaced
    kubectl scale statefulset db --replicas=1
    come_back db

    local unpin='.csi.registrarImage = "rbc.test/registrar:1" | del(.volumes.db.primary) | .volumes.db.persistentVolume = "old-db-a"'
    expect "a claimed volume is not unpinned by mistake" refuses "is claimed as" deploy old "$unpin"
    kubectl scale statefulset db --replicas=0
    kubectl wait --for=delete pod/db-0 --timeout=400s
    kubectl delete pv old-db-a --wait=false
    kubectl patch pv old-db-a --patch='{"metadata": {"finalizers": null}}'
    deploy old "$unpin"
    kubectl cordon a
    kubectl scale statefulset db --replicas=1
    come_back db
    expect "the primary has followed the pod" is_primary b 9750
    expect "the claim is the same" holds ".metadata.uid == \"$claim\" and .status.phase == \"Bound\"" get pvc data-db-0
    kubectl uncordon a

    kubectl delete statefulset db --cascade=foreground
    kubectl delete pvc data-db-0
    helm uninstall old --namespace=kube-system
    await "the release is gone" have_pods 0 old
}
