# Correct the Drell-Yan simulation alone, against data minus every other background.
# The files are CMS's 2012 muon + tau open data. Each simulated row's `weight` holds its cross section.

source:
  - {name: DY, files: DYJetsToLLSkim.root, weight: weight, cut: &opposite q_1 * q_2 < 0}

target:
  - {name: data, files: &data Run2012*.root, cut: *opposite}
  - {name: ttbar, files: TTbarSkim.root, weight: weight, cut: *opposite, subtract: true}
  - {name: W+jets, files: W*JetsToLNuSkim.root, weight: weight, cut: *opposite, subtract: true}
  # QCD is not simulated. It is what the same-sign data hold beyond the simulation.
  - {name: same-sign data, files: *data, cut: &same q_1 * q_2 > 0, subtract: true}
  - {name: same-sign DY, files: DYJetsToLLSkim.root, weight: weight, cut: *same}
  - {name: ttbar, files: TTbarSkim.root, weight: weight, cut: *same}
  - {name: W+jets, files: W*JetsToLNuSkim.root, weight: weight, cut: *same}

variations:  # of the cross sections; a name addresses both of its datasets
  ttbar_up: {target.ttbar.scale: 1.1}
  ttbar_down: {target.ttbar.scale: 0.9}
  wjets_up: {target.W+jets.scale: 1.15}
  wjets_down: {target.W+jets.scale: 0.85}

cut: (mt_1 < 30) & (iso_1 < 0.1)
z: [npv, njets]
x: [pt_1, pt_2, pt_met]
spectators: [m_vis]
kind: joint
friends: root

report:
  labels: {npv: Vertices, njets: Jets, pt_1: Muon pT, pt_2: Tau pT, pt_met: Missing pT, m_vis: Visible mass}
  units: {pt_1: GeV, pt_2: GeV, pt_met: GeV, m_vis: GeV}
  ratio_panel: target/source
