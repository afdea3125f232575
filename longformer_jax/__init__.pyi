# The public names. Each is imported on first use: the op should not wait for Orbax, nor `--help` for JAX.
from . import scores as scores
from .attention.adapter import attention_fn as attention_fn
from .attention.inspection import plot_attention_pattern as plot_attention_pattern
from .attention.op import banded_attention as banded_attention
from .conversion.convert import convert as convert
from .conversion.opening import load_model as load_model
from .exporting.export import export as export
from .inference.pipeline import Pipeline as Pipeline, embed as embed, predict as predict
from .models.char_lm.model import CharLM as CharLM, CharLMConfig as CharLMConfig
from .models.led.config import LEDConfig as LEDConfig
from .models.led.model import LEDForConditionalGeneration as LEDForConditionalGeneration
from .models.longformer.config import LongformerConfig as LongformerConfig
from .models.longformer.encoder import (
    LongformerForMaskedLM as LongformerForMaskedLM,
    LongformerForMultipleChoice as LongformerForMultipleChoice,
    LongformerForQuestionAnswering as LongformerForQuestionAnswering,
    LongformerForSequenceClassification as LongformerForSequenceClassification,
    LongformerForTokenClassification as LongformerForTokenClassification,
    LongformerModel as LongformerModel,
    LongformerSelfAttention as LongformerSelfAttention,
)
from .models.modernbert.config import ModernBertConfig as ModernBertConfig
from .models.modernbert.encoder import (
    ModernBertForMaskedLM as ModernBertForMaskedLM,
    ModernBertForMultipleChoice as ModernBertForMultipleChoice,
    ModernBertForQuestionAnswering as ModernBertForQuestionAnswering,
    ModernBertForSequenceClassification as ModernBertForSequenceClassification,
    ModernBertForTokenClassification as ModernBertForTokenClassification,
    ModernBertModel as ModernBertModel,
)
from .search.index import Index as Index
from .search.scoring import Hit as Hit
from .tasks.char_lm import CharLMTask as CharLMTask
from .tasks.classification import ClassificationTask as ClassificationTask
from .tasks.mlm import MaskedLMTask as MaskedLMTask
from .tasks.multiple_choice import MultipleChoiceTask as MultipleChoiceTask
from .tasks.qa import QuestionAnsweringTask as QuestionAnsweringTask
from .tasks.retrieval import RetrievalTask as RetrievalTask
from .tasks.summarization import SummarizationTask as SummarizationTask
from .tasks.tagging import TaggingTask as TaggingTask
from .tasks.task import Task as Task
from .training.config import load_config as load_config
from .training.loop import train as train
