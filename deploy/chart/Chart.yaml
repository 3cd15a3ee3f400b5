apiVersion: v2
name: hoplens
description: Where each inference request spent its time, from packets and GPU telemetry
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
