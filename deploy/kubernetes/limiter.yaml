# One limiter, which keeps usage on a volume. Set the image below, and then:
#   kubectl create namespace levee
#   kubectl -n levee create secret generic levee \
#     --from-literal=LEVEE_TOKEN="$LEVEE_TOKEN" --from-literal=LEVEE_ADMIN_TOKEN="$LEVEE_ADMIN_TOKEN"
#   kubectl -n levee create configmap levee --from-file=levee.json
#   kubectl apply -f deploy/kubernetes/limiter.yaml
#
# Proxies reach it at levee.levee.svc.cluster.local:7450. For the dashboard:
#   kubectl -n levee port-forward deployment/levee 7451
apiVersion: v1
kind: Service
metadata:
  name: levee
  namespace: levee
spec:
  selector: { app.kubernetes.io/name: levee }
  ports:
    - { name: http, port: 7450, targetPort: limiter, appProtocol: http }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: levee
  namespace: levee
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 2Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: levee
  namespace: levee
spec:
  # A store in a folder serves one limiter at a time, so the old pod must end before the new one
  # starts. Proxies follow on_failure meanwhile. For more replicas, use limiter-redis.yaml.
  replicas: 1
  strategy: { type: Recreate }
  selector:
    matchLabels: { app.kubernetes.io/name: levee }
  template:
    metadata:
      labels: { app.kubernetes.io/name: levee }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7451"
    spec:
      automountServiceAccountToken: false
      # Otherwise the Service's name would fill the environment with variables that start LEVEE_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: levee
          image: registry.example.com/levee:0.2.0
          args:
            - serve
            - --config=/etc/levee/levee.json
            - --store=/var/lib/levee
            - --listen=0.0.0.0:7450
            - --admin=0.0.0.0:7451
            # For plans, put keys.json in a Secret named levee-keys, and add:
            # - --keys=/etc/levee-keys/keys.json
          env:
            - name: LEVEE_TOKEN
              valueFrom:
                secretKeyRef: { name: levee, key: LEVEE_TOKEN }
            - name: LEVEE_PREVIOUS_TOKEN
              valueFrom:
                secretKeyRef: { name: levee, key: LEVEE_PREVIOUS_TOKEN, optional: true }
            - name: LEVEE_ADMIN_TOKEN
              valueFrom:
                secretKeyRef: { name: levee, key: LEVEE_ADMIN_TOKEN }
          ports:
            - { name: limiter, containerPort: 7450 }
            - { name: admin, containerPort: 7451 }
          startupProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: { path: /healthz, port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
          # No CPU limit, because a throttled limiter would miss central.timeout.
          resources:
            requests: { cpu: 250m, memory: 256Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          # Whole folders, because a file that is mounted by subPath never gets updates.
          volumeMounts:
            - { name: policy, mountPath: /etc/levee, readOnly: true }
            - { name: keys, mountPath: /etc/levee-keys, readOnly: true }
            - { name: store, mountPath: /var/lib/levee }
      volumes:
        - name: policy
          configMap: { name: levee }
        - name: keys
          secret: { secretName: levee-keys, optional: true }
        - name: store
          persistentVolumeClaim: { claimName: levee }
