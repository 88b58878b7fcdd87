# Replicas of the limiter that share a Redis or Valkey of yours. Set the image and --store below, and then:
#   kubectl create namespace levee
#   kubectl -n levee create secret generic levee \
#     --from-literal=LEVEE_TOKEN="$LEVEE_TOKEN" --from-literal=LEVEE_ADMIN_TOKEN="$LEVEE_ADMIN_TOKEN" \
#     --from-literal=LEVEE_REDIS_PASSWORD="$LEVEE_REDIS_PASSWORD"
#   kubectl -n levee create configmap levee --from-file=levee.json
#   kubectl apply -f deploy/kubernetes/limiter-redis.yaml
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
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: levee
  namespace: levee
spec:
  maxUnavailable: 1
  # No replica is ready while the store is away, which must not stop a node from draining.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: levee }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: levee
  namespace: levee
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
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
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: levee }
      containers:
        - name: levee
          image: registry.example.com/levee:0.2.0
          args:
            - serve
            - --config=/etc/levee/levee.json
            - --store=redis://levee@valkey.example.com:6379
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
            - name: LEVEE_REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: levee, key: LEVEE_REDIS_PASSWORD, optional: true }
          ports:
            - { name: limiter, containerPort: 7450 }
            - { name: admin, containerPort: 7451 }
          # /healthz fails while the store is away. A restart would not help, so it decides only readiness.
          startupProbe:
            tcpSocket: { port: admin }
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            tcpSocket: { port: admin }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { path: /healthz, port: admin }
            periodSeconds: 2
          # Keeps answering while the nodes take this pod out of the Service. Needs Kubernetes 1.30.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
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
      volumes:
        - name: policy
          configMap: { name: levee }
        - name: keys
          secret: { secretName: levee-keys, optional: true }
