"""Node classifiers: R-GCN and DR-GCN, personalized PageRank, and RDF2Vec."""
