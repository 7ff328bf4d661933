# Correct each muon's isolation and impact parameter, straight from NanoAOD.
# `steelyard.demos.nanoaod.write(".")` makes toy files with a known answer.

source:
  weight: genWeight
  sum_of_weights: Runs/genEventSumw
  datasets:  # each scale is a cross section times the luminosity
    - {name: DY, files: dy_*.root, scale: 25000}
    - {name: ttbar, files: ttbar_*.root, scale: 3333.33}
    - {name: W+jets, files: wjets_*.root, scale: 250000}
target:
  - {name: data, files: data_*.root}

objects: Muon
cut: Muon_looseId
z: [Muon_pt, abs(Muon_eta), PV_npvs]
x: [Muon_pfRelIso04_all, Muon_sip3d]
kind: conditional
keep: [run, event]
friends: root
