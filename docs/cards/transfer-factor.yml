# The factor that takes QCD from same-sign to opposite-sign pairs, in CMS's 2012 muon + tau open data.
# On both sides QCD is data minus simulation. The factor is measured where the muon is not isolated.

source:
  cut: q_1 * q_2 > 0
  datasets: &qcd
    - {name: data, files: Run2012*.root}
    - {name: DY, files: DYJetsToLLSkim.root, weight: weight, subtract: true}
    - {name: ttbar, files: TTbarSkim.root, weight: weight, subtract: true}
    - {name: W+jets, files: W*JetsToLNuSkim.root, weight: weight, subtract: true}
target:
  cut: q_1 * q_2 < 0
  datasets: *qcd

cut: (iso_1 > 0.25) & (mt_1 < 50)
x: [njets, pt_1, pt_2]
spectators: [m_vis]
normalize: target  # the weights carry the yield as well as the shape

validation:
  nearly-isolated: (iso_1 > 0.15) & (iso_1 <= 0.25) & (mt_1 < 50)
