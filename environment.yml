# In the checkout: conda env create -f environment.yml
name: raybatch
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - .[agreement,documents,embedded,server,codeflare]
