"""Bibliography entries of the methods section, by citation key."""

REFERENCES = {
    "ashour": "Ashour AS, Eissa MM, Wahba MA, et al. Ensemble-based bag of features for automated classification of "
    "normal and COVID-19 CXR images. Biomed Signal Process Control 2021;68:102656.",
    "autoencoder": "Gayathri JL, Abraham B, Sujarani MS, Nair MS. A computer-aided diagnosis system for the "
    "classification of COVID-19 and non-COVID-19 pneumonia on chest X-ray images by integrating CNN with sparse "
    "autoencoder and feed forward neural network. Comput Biol Med 2022;141:105134.",
    "bootstrap": "Rubin DB. The Bayesian bootstrap. Ann Stat 1981;9:130-134.",
    "border": "Maguolo G, Nanni L. A critic evaluation of methods for COVID-19 automatic detection from X-ray images. "
    "Inf Fusion 2021;76:1-7.",
    "cfs": "Hall MA. Correlation-based feature selection for machine learning. PhD thesis, University of Waikato, "
    "1999.",
    "combat": "Johnson WE, Li C, Rabinovic A. Adjusting batch effects in microarray expression data using empirical "
    "Bayes methods. Biostatistics 2007;8:118-127.",
    "corrected test": "Nadeau C, Bengio Y. Inference for the generalization error. Mach Learn 2003;52:239-281.",
    "dcv": "Cevikalp H, Neamtu M, Wilkes M, Barkana A. Discriminative common vectors for face recognition. IEEE Trans "
    "Pattern Anal Mach Intell 2005;27:4-13.",
    "forest": "Breiman L. Random forests. Mach Learn 2001;45:5-32.",
    "gil": "Gil D, Díaz-Chito K, Sánchez C, Hernández-Sabaté A. Early screening of SARS-CoV-2 by intelligent analysis "
    "of X-ray images. arXiv:2005.13928, 2020.",
    "hog": "Dalal N, Triggs B. Histograms of oriented gradients for human detection. Proc CVPR 2005;1:886-893.",
    "lbp": "Ojala T, Pietikäinen M, Mäenpää T. Multiresolution gray-scale and rotation invariant texture "
    "classification with local binary patterns. IEEE Trans Pattern Anal Mach Intell 2002;24:971-987.",
    "mobilenet": "Qin D, Leichner C, Delakis M, et al. MobileNetV4: universal models for the mobile ecosystem. Proc "
    "ECCV 2024.",
    "mrmr": "Ding C, Peng H. Minimum redundancy feature selection from microarray gene expression data. J Bioinform "
    "Comput Biol 2005;3:185-205.",
    "nih": "Wang X, Peng Y, Lu L, Lu Z, Bagheri M, Summers RM. ChestX-ray8: hospital-scale chest X-ray database and "
    "benchmarks on weakly-supervised classification and localization of common thorax diseases. Proc CVPR 2017. Data "
    "from the NIH Clinical Center, nihcc.app.box.com/v/ChestXray-NIHCC.",
    "platt": "Platt JC. Probabilistic outputs for support vector machines and comparisons to regularized likelihood "
    "methods. In: Advances in Large Margin Classifiers. MIT Press, 1999.",
    "radiomics": "van Griethuysen JJM, Fedorov A, Parmar C, et al. Computational radiomics system to decode the "
    "radiographic phenotype. Cancer Res 2017;77:e104-e107.",
    "ridge": "Hoerl AE, Kennard RW. Ridge regression: biased estimation for nonorthogonal problems. Technometrics "
    "1970;12:55-67.",
    "scikit-learn": "Pedregosa F, Varoquaux G, Gramfort A, et al. Scikit-learn: machine learning in Python. J Mach "
    "Learn Res 2011;12:2825-2830.",
    "subspace": "Ho TK. The random subspace method for constructing decision forests. IEEE Trans Pattern Anal Mach "
    "Intell 1998;20:832-844.",
    "surf": "Bay H, Ess A, Tuytelaars T, Van Gool L. Speeded-up robust features (SURF). Comput Vis Image Underst "
    "2008;110:346-359.",
    "svm": "Cortes C, Vapnik V. Support-vector networks. Mach Learn 1995;20:273-297.",
}
