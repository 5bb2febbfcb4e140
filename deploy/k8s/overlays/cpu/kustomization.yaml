# For trying Warpline and testing clients, with smaller limits. The weights count as host memory.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../../base]
patches:
  - target: {kind: Deployment, name: warpline}
    patch: |-
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --backend=cpu
  - patch: |-
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: warpline, namespace: warpline}
      spec:
        template:
          spec:
            containers:
              - name: server
                env:
                  - {name: MAX_MESSAGE_BYTES, value: 128MiB}
                  - {name: MAX_RECEIVING, value: "4"}
                  - {name: MAX_ADMITTED_BYTES, value: 512MiB}
                  - {name: MAX_WEIGHTS_BYTES, value: 2GiB}
                resources:
                  requests: {cpu: "1", memory: 5Gi}
                  limits: {memory: 5Gi}
