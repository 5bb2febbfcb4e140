# Runs your program beside the server, in the container "caller". The two talk over a Unix socket
# and shared memory. The server then has no gRPC port, and so needs no Service or certificates.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata: {name: warpline, namespace: warpline}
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
                  - {name: LISTEN, value: "unix:/run/warpline/socket"}
                  - {name: MAX_SHARED_BYTES, value: 4GiB}
                ports: [{containerPort: 50051, $patch: delete}]
                # Shared pages count against whichever container touches them first.
                resources:
                  requests: {memory: 14Gi}
                  limits: {memory: 14Gi}
                volumeMounts:
                  - {mountPath: /etc/warpline/tls, $patch: delete}
                  - {name: socket, mountPath: /run/warpline}
            volumes:
              - {name: tls, $patch: delete}
              - {name: socket, emptyDir: {}}
  - target: {kind: Deployment, name: warpline}
    patch: |-
      # The three TLS flags, and the connection age that follows them.
      - {op: test, path: /spec/template/spec/containers/0/args/5, value: --max-connection-age=30}
      - {op: remove, path: /spec/template/spec/containers/0/args/5}
      - {op: remove, path: /spec/template/spec/containers/0/args/4}
      - {op: remove, path: /spec/template/spec/containers/0/args/3}
      - {op: remove, path: /spec/template/spec/containers/0/args/2}
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --max-shared-bytes=$(MAX_SHARED_BYTES)
      - op: add
        path: /spec/template/spec/containers/-
        value:
          name: caller
          image: caller
          env: [{name: WARPLINE_TARGET, value: "unix:/run/warpline/socket"}]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts: [{name: socket, mountPath: /run/warpline}]
